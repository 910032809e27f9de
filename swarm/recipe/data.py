"""The `data` keys of a recipe."""

import codecs
import io
from typing import Annotated

from pydantic import AfterValidator

from swarm.recipe.fields import Section


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name)
    except LookupError:
        raise ValueError("should be a text encoding such as utf-8, utf-16, latin-1 or gb18030") from None
    return codecs.lookup(name).name


class DataSettings(Section):
    sources: tuple[str, ...] = ()
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
