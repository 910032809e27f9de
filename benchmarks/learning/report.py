"""Curves as a Markdown table and as a plot."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.learning.trial import Curve

_FROM = 0.1  # of each run: the first losses are so high that they would flatten the rest


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n|---{'|--:' * (len(header) - 1)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def summary(curve: Curve) -> list[str]:
    return [f"{curve.seconds[-1]:,.0f}", f"{curve.tokens[-1] / 1e6:.2f}M", f"{curve.final_loss:.3f}"]


SUMMARY = ("Seconds", "Tokens", "Loss")


def plot(path: Path, title: str, curves: Mapping[str, Curve], dashed: Sequence[str] = ()) -> None:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    by_time, by_tokens = figure.subplots(ncols=2, sharey=True)
    for label, curve in curves.items():
        first = next(index for index, tokens in enumerate(curve.tokens) if tokens >= _FROM * curve.tokens[-1])
        style = "--" if label in dashed else "-"
        by_time.plot(curve.seconds[first:], curve.losses[first:], style, label=label)
        by_tokens.plot([tokens / 1e6 for tokens in curve.tokens[first:]], curve.losses[first:], style)
    by_time.set(xlabel="Seconds", ylabel="Held-out loss")
    by_tokens.set(xlabel="Millions of tokens")
    for axes in (by_time, by_tokens):
        axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=100)
    print(f"\nPlot: {path}")
