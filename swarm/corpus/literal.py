"""A twin of a tokenizer in which no text from outside can become a special token."""

import json
import secrets
from typing import Any

from tokenizers import Tokenizer

# No document holds this, as it is drawn anew in each process. It never reaches a token id.
SECRET = f"\U0010fffd{secrets.token_hex(8)}"


def alias(token: int) -> str:
    return f"{SECRET}x{token}x"


def literal_twin(tokenizer: Tokenizer) -> Tokenizer:
    """The same ids, but each special token is spelled as its alias."""
    description = json.loads(tokenizer.to_str())
    renamed = {}
    for token in description["added_tokens"]:
        if token["special"]:
            renamed[token["content"]] = alias(token["id"])
            token["content"] = alias(token["id"])
    _rename(description["model"], renamed)
    description["post_processor"] = None
    return Tokenizer.from_str(json.dumps(description))


def _rename(model: dict[str, Any], renamed: dict[str, str]) -> None:
    """The model's own vocabulary may hold the special tokens too, and reach them from plain characters."""
    if isinstance(model["vocab"], dict):
        model["vocab"] = {renamed.get(piece, piece): token for piece, token in model["vocab"].items()}
    else:
        model["vocab"] = [[renamed.get(piece, piece), score] for piece, score in model["vocab"]]
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if renamed.keys().isdisjoint([*pair, "".join(pair)])]
    if model.get("unk_token") in renamed:
        model["unk_token"] = renamed[model["unk_token"]]
