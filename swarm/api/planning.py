"""From recipe keys to the model that they mean. No weights are read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from swarm.api.origins import Origin, open_origin
from swarm.corpus.loading import load_tokenizer
from swarm.corpus.spec import TokenizerSpec
from swarm.corpus.tokenizer import TextCodec
from swarm.errors import SwarmError
from swarm.model.architecture import Architecture
from swarm.recipe import Recipe, recipe_from_keys


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    architecture: Architecture
    origin: Origin | None = None  # None: it starts from scratch
    given_tokenizer: TokenizerSpec | None = None

    def tokenizer(self) -> TokenizerSpec | None:
        """None if one is to be trained."""
        if self.origin is None:
            return self.given_tokenizer
        if tokenizer := self.origin.tokenizer() or self.given_tokenizer:
            return tokenizer
        raise SwarmError(
            f"{self.recipe.model.pretrained} has no tokenizer. Name its one with `--set data.tokenizer=...`."
        )


def plan(keys: Mapping[str, object]) -> Plan:
    recipe = recipe_from_keys(keys)  # a mistake in these shows before anything is fetched
    given = load_tokenizer(recipe.data.tokenizer) if recipe.data.tokenizer else None
    name = recipe.model.pretrained
    if name is None:
        if given:
            recipe = recipe_from_keys({"model.vocab_size": TextCodec(given).size, **keys})
        return Plan(recipe, recipe.architecture, given_tokenizer=given)

    origin = open_origin(name)
    model = origin.architecture()
    recipe = recipe_from_keys(keys, pretrained=model)
    # RoPE can be trained on to any length, but a table of positions has an end.
    if model.shape is None and model.context and recipe.train.seq_len > model.context:
        raise SwarmError(
            f"train.seq_len is {recipe.train.seq_len}, but {name} takes {model.context} at most. Lower it."
        )
    if recipe.model.lora and not model.linears:
        raise SwarmError(f"{name} has no linear layers for LoRA to adapt. Leave out model.lora_rank.")
    return Plan(recipe, replace(model, lora=recipe.model.lora), origin, given)
