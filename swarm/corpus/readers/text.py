"""From a file's bytes to its text."""

import codecs
import io
from collections.abc import Iterator

from swarm.corpus.readers.file import DataFile
from swarm.errors import SwarmError

CHUNK_BYTES = 1 << 16
HEAD_BYTES = 8192
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
TEXT_SUFFIXES = {".txt", ".text", ".md", ".markdown", ".rst", ".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson"}


def is_binary(file: DataFile) -> bool:
    """Whether the file starts with NULs in it. So does misread UTF-16, which is an error, not a file to pass over."""
    head = file.head(HEAD_BYTES)
    if head.startswith(codecs.BOM_UTF8) and not file.encoding.startswith("utf-8"):  # latin-1 would garble it unnoticed
        raise _not_text(file, 1, "it starts with UTF-8's byte order mark", "utf-8")
    text, nul, _ = head.decode(file.encoding, errors="replace").partition("\0")
    if nul and (head.startswith(UTF16_MARKS) or file.suffix in TEXT_SUFFIXES):
        raise _not_text(file, text.count("\n") + 1, "it holds NUL, so it is UTF-16 or damaged", "utf-16")
    return bool(nul)


def read_chunks(file: DataFile) -> Iterator[str]:
    """The file's text, a little at a time, with LF line ends and no leading byte order mark."""
    decoder = _new_decoder(file.encoding)
    line, at_start = 1, True
    with file.open() as content:
        while True:
            raw, state = content.read(CHUNK_BYTES), decoder.getstate()
            try:
                text = decoder.decode(raw, final=not raw)
            except UnicodeError as error:
                decoder.setstate(state)
                line += _count_lines_before_error(decoder, raw)
                cause = getattr(error, "reason", str(error))
                raise _not_text(file, line, cause, "cp1252") from error
            line += text.count("\n")
            if text:
                yield text.removeprefix("\ufeff") if at_start else text
                at_start = False
            if not raw:
                return


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _new_decoder(encoding: str) -> io.IncrementalNewlineDecoder:
    return io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)


def _count_lines_before_error(decoder: io.IncrementalNewlineDecoder, raw: bytes) -> int:
    lines = 0
    for place in range(len(raw)):
        try:
            lines += decoder.decode(raw[place : place + 1]).count("\n")
        except UnicodeError:
            break
    carriage_return_held_back = decoder.getstate()[1] & 1
    return lines + carriage_return_held_back


def _not_text(file: DataFile, line: int, cause: str, example: str) -> SwarmError:
    encoding = file.encoding
    return SwarmError(
        f"{file.at(line)}, is not {encoding} text: {cause}. Save the file as {encoding}, or name the encoding of "
        f"all the files, as in `--set data.encoding={example}` "
        "(usual ones: utf-8, utf-16, utf-16-le, cp1252, latin-1, gb18030)."
    )
