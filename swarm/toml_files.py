"""Reading the TOML that users write: recipes and pipelines."""

import tomllib
from pathlib import Path
from typing import Any

from swarm.errors import SwarmError

_LARGEST_FILE = 2**20


def read_toml(path: Path, kind: str, *, if_too_large: str = "Check the path.") -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
        if len(text) > _LARGEST_FILE:
            raise SwarmError(f"{path} is over 1 MB, so it is no {kind}. {if_too_large}")
        return tomllib.loads(text)
    except OSError as error:
        raise SwarmError(f"Cannot read the {kind} {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise SwarmError(f"The {kind} {path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SwarmError(
            f'The {kind} {path} is not valid TOML: {error}. Text goes in straight quotes, as in tokens = "20M".'
        ) from None
