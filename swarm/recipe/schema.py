"""Every recipe key, with its type, limits and default. Keys with no default here take the preset's."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from swarm.model.architecture import Architecture
from swarm.model.optimizer import Optimizer
from swarm.model.shape import Shape
from swarm.recipe.data import DataSettings
from swarm.recipe.fields import Count, Positive, Real, Section, Size, as_count, as_number, as_word
from swarm.recipe.merge import MergeSettings


class ModelSettings(Section):
    preset: str
    hidden_size: Size
    num_hidden_layers: Annotated[Size, Field(le=1024)]
    num_attention_heads: Size
    num_key_value_heads: Size
    intermediate_size: Size
    vocab_size: Annotated[Size, Field(ge=259)]  # every byte, and three special tokens
    head_dim: Size | None = None
    rms_norm_eps: Positive = Shape.rms_norm_eps
    rope_theta: Positive = Shape.rope_theta
    tie_word_embeddings: bool = Shape.tie_word_embeddings

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        heads = f"model.num_attention_heads ({self.num_attention_heads})"
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(f"{heads} must be a multiple of model.num_key_value_heads ({self.num_key_value_heads})")
        # Transformers asks for this even where head_dim is given.
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"model.hidden_size ({self.hidden_size}) must be a multiple of {heads}")
        if self.head_size % 2:
            raise ValueError(f"each head is {self.head_size} wide, but RoPE needs an even width; set model.head_dim")
        return self


class TrainSettings(Section):
    tokens: Count = 20_000_000
    epochs: Annotated[Positive, Field(le=10**4)] | None = None  # takes the place of `tokens` once the corpus is counted
    seq_len: Annotated[Size, Field(ge=2, le=2**17)]
    batch_tokens: Size
    optimizer: Annotated[Literal["muon", "adamw"], BeforeValidator(as_word)]
    lr: Positive
    warmup_steps: Annotated[int, BeforeValidator(as_count), Field(ge=0)] = 30
    decay_fraction: Annotated[Real, Field(ge=0, le=1)] = 0.6
    weight_decay: Annotated[Real, Field(ge=0)] = 0.1
    max_grad_norm: Positive = 1.0
    seed: Annotated[int, BeforeValidator(as_number), Field(ge=0)] = 0

    @model_validator(mode="after")
    def _rows_are_whole(self) -> Self:
        if self.batch_tokens % self.seq_len:
            raise ValueError(
                f"train.batch_tokens ({self.batch_tokens}) must be a multiple of train.seq_len ({self.seq_len})"
            )
        return self


class Recipe(Section):
    model: ModelSettings
    data: DataSettings = DataSettings()
    train: TrainSettings
    merge: MergeSettings = MergeSettings()

    @property
    def shape(self) -> Shape:
        return Shape(**self.model.model_dump(exclude={"preset", "head_dim"}), head_dim=self.model.head_size)

    @property
    def architecture(self) -> Architecture:
        """Of a model that starts from scratch. A pretrained one's comes from its files."""
        return Architecture.llama(self.shape, context=self.train.seq_len)

    @property
    def optimizer(self) -> Optimizer:
        return Optimizer(self.train.optimizer, self.train.weight_decay, self.train.max_grad_norm)

    @property
    def rows(self) -> int:
        return self.train.batch_tokens // self.train.seq_len
