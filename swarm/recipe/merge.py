"""The `merge` keys of a recipe."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from swarm.recipe.fields import Count, Positive, Real, Section, auto_as_none


class MergeSettings(Section):
    every_steps: Count = 500
    local_steps: Count = 10
    min_rounds: Count = 50
    max_minutes: Positive = 15.0
    min_seconds: Annotated[Annotated[Real, Field(ge=0)] | None, BeforeValidator(auto_as_none)] = (
        None  # None: the store's
    )
    momentum: Annotated[Real, Field(ge=0, lt=1)] = 0.8
