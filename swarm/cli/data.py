"""`swarm data`."""

from typing import Annotated

import typer

import swarm
from swarm.cli import options
from swarm.cli.output import harmless, out, show_json
from swarm.units import format_bytes

commands = typer.Typer()

_SAMPLE_WIDTH = 100
_FILES_SHOWN = 5


@commands.command(rich_help_panel="Look")
def data(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH", help="Files, folders, globs or hf://datasets/... Default: the built-in text."),
    ] = None,
    settings: options.SetData = None,
    as_json: options.Json = False,
) -> None:
    """Show what training would read, and which files it would pass over."""
    preview = swarm.preview_data(paths, settings=options.parse_settings(settings))
    if as_json:
        return show_json(preview)
    chats = f" ({preview.chats:,} of them chats)" if preview.chats else ""
    out.print(f"{preview.documents:,} document(s){chats}, {format_bytes(preview.bytes)} of text")
    for sample in preview.samples:
        out.print(f"  {sample[:_SAMPLE_WIDTH]!r}")
    _show_list("Read:", _files_by_reading(preview.read_as))
    empty = [f"{name}: {count:,} record(s) with no text or no answer" for name, count in preview.empty_records.items()]
    _show_list("Left out:", empty)
    _show_list("Passed over:", [f"{skipped.path}: {skipped.reason}" for skipped in preview.skipped])
    return None


def _files_by_reading(read_as: dict[str, str]) -> list[str]:
    groups: dict[str, list[str]] = {}
    for name, reading in read_as.items():
        groups.setdefault(reading, []).append(name)
    lines = []
    for reading, names in groups.items():
        lines += [f"{name}: {reading}" for name in names[:_FILES_SHOWN]]
        if len(names) > _FILES_SHOWN:
            lines.append(f"and {len(names) - _FILES_SHOWN:,} more: {reading}")
    return lines


def _show_list(heading: str, lines: list[str]) -> None:
    if lines:
        out.print(heading)
        out.print(harmless("\n".join(f"  {line}" for line in lines)))
