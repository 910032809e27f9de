"""The bytes that each token stands for. Decoding cannot say, because a token may hold part of a character."""

import re

from tokenizers import Tokenizer, pre_tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def spell_tokens(tokenizer: Tokenizer, size: int) -> list[bytes]:
    """By id, as in the middle of a text. An id that is not in use is empty."""
    added = {token: entry.content for token, entry in tokenizer.get_added_tokens_decoder().items()}
    pieces = {token: piece for piece, token in tokenizer.get_vocab().items() if token not in added}
    is_byte_level = tokenizer.decoder is not None and tokenizer.decoder.decode(["aĠa"]) == "a a"
    spelled = _from_byte_alphabet(pieces) if is_byte_level else _by_decoding(pieces, tokenizer)
    spelled |= {token: content.replace("▁", "▁" if is_byte_level else " ").encode() for token, content in added.items()}
    return [spelled.get(token, b"") for token in range(size)]


def _from_byte_alphabet(pieces: dict[int, str]) -> dict[int, bytes]:
    # Printable bytes stand for themselves. The others, in order, take the characters from 256 up.
    letters = set(map(ord, pre_tokenizers.ByteLevel.alphabet()))
    moved = dict(enumerate((byte for byte in range(256) if byte not in letters), 256))
    return {token: piece.translate(moved).encode("latin-1", "ignore") for token, piece in pieces.items()}


def _by_decoding(pieces: dict[int, str], tokenizer: Tokenizer) -> dict[int, bytes]:
    # Alone, a piece would lose its leading space.
    decode = tokenizer.decoder.decode if tokenizer.decoder else " ".join
    return {
        token: bytes.fromhex(byte[1]) if (byte := _BYTE_TOKEN.fullmatch(piece)) else decode(["a", piece])[1:].encode()
        for token, piece in pieces.items()
    }
