"""Everything that defines how a model's text becomes tokens."""

from dataclasses import dataclass, field

END_OF_TEXT_TOKEN = "<|endoftext|>"
# What a tokenizer that we train reserves.
SPECIAL_TOKENS = (END_OF_TEXT_TOKEN, "<|im_start|>", "<|im_end|>")


@dataclass(frozen=True)
class TokenizerSpec:
    """A tokenizer.json, with its special tokens and chat template."""

    tokenizer_json: bytes = field(repr=False)
    # Under Transformers' keys. Only eos_token must be there.
    special_tokens: dict[str, str] = field(
        default_factory=lambda: dict.fromkeys(("bos_token", "eos_token", "pad_token"), END_OF_TEXT_TOKEN)
    )
    chat_template: str | None = None
    takes_parts: bool = False  # the template wants each content as a list of texts and images

    @property
    def end_of_text(self) -> str:
        return self.special_tokens["eos_token"]
