"""The kinds of value that recipe keys take."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from swarm.units import parse_count


def as_number(value: object) -> object:
    if isinstance(value, bool):  # pydantic would read true as 1
        raise ValueError("should be a number")
    return value


def as_count(value: object) -> object:
    return parse_count(value) if isinstance(value, str) else as_number(value)


def as_word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def auto_as_none(value: object) -> object:
    return None if as_word(value) == "auto" else value


Count = Annotated[int, BeforeValidator(as_count), Field(ge=1, le=10**15)]
Size = Annotated[int, BeforeValidator(as_count), Field(ge=1, le=2**22)]
Real = Annotated[float, BeforeValidator(as_number), Field(allow_inf_nan=False)]
Positive = Annotated[Real, Field(gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
