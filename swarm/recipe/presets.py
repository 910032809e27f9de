"""The ready model sizes. A recipe's own keys go on top of one of these."""

DEFAULT_PRESET = "tiny"

_KEYS = (
    "model.hidden_size",
    "model.num_hidden_layers",
    "model.num_attention_heads",
    "model.num_key_value_heads",
    "model.intermediate_size",
    "model.vocab_size",
    "train.seq_len",
    "train.batch_tokens",
    "train.optimizer",
    "train.lr",
)
_VALUES = {
    "tiny": (128, 4, 4, 2, 384, 2_048, 128, 1_024, "muon", 0.006),
    "small": (384, 6, 6, 2, 1_024, 8_192, 256, 2_048, "muon", 0.003),
    "medium": (512, 8, 8, 2, 1_408, 32_768, 256, 2_048, "muon", 0.002),
    "base": (576, 30, 9, 3, 1_536, 49_152, 256, 1_024, "adamw", 0.0005),
}
PRESETS: dict[str, dict[str, object]] = {name: dict(zip(_KEYS, row, strict=True)) for name, row in _VALUES.items()}
