"""The model card: README.md at the root of a store or an export."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

from swarm.run.history import History, Member
from swarm.run.records import Record, RoundSummary
from swarm.run.run import Run
from swarm.run.setup.disclosure import what_the_store_holds
from swarm.units import format_count

CARD = "README.md"
MARK = "trained with swarmtrain"  # in the title, where it shows that an export may be replaced
EXPORT_MARK = "converted with swarmtrain"  # the same, of a pretrained model

_LOSS_ROWS = 20
_NODE_ROWS = _CLASSES_SHOWN = 50
_BAR_WIDTH = 30


def model_card(run: Run, record: Record, history: History, *, is_adapter: bool = False) -> str:
    if not run.is_stored:
        return "\n".join(
            [*_header(run, False), "", f"# {_base_name(run)}, {EXPORT_MARK}", "", "Its licence applies.", ""]
        )
    rounds = history.rounds[: record.round + 1]
    shown = [*rounds[: -1 : len(rounds) // _LOSS_ROWS + 1], rounds[-1]]
    worst = max(summary.val_loss for summary in shown) or 1
    members = sorted(history.members.values(), key=lambda member: -member.steps)
    all_steps = sum(member.steps for member in members) or 1
    lines = [
        *_header(run, is_adapter),
        "",
        f"{_introduction(run, is_adapter)} These are the weights of round {record.round}, after "
        f"{format_count(record.tokens)} of {format_count(record.settings.tokens)} {run.unit}. {_held_out(run, record)}",
        "",
        _usage(run, is_adapter),
        "",
        _where_the_text_is(run),
        "",
        *_scores(run, rounds),
        "## Loss history",
        "",
        f"| Round | {run.unit.capitalize()} | Held-out loss | |",
        "|--:|--:|--:|:--|",
        *(f"| {s.round} | {format_count(s.tokens)} | {s.val_loss:.3f} | {_bar(s.val_loss / worst)} |" for s in shown),
        "",
        *_contributors(members, all_steps),
        "## Nodes",
        "",
        "| Node | Hardware | Steps | Share |",
        "|:--|:--|--:|--:|",
        *(
            f"| {_as_text(m.latest.node)} | {_as_text(m.latest.hardware)} | {m.steps:,} | {m.steps / all_steps:.0%} |"
            for m in members[:_NODE_ROWS]
        ),
    ]
    return "\n".join(lines) + "\n"


def _held_out(run: Run, record: Record) -> str:
    loss, bits = f"Held-out loss is {record.val_loss:.3f}", run.bits_per_byte(record.val_loss)
    mean = (
        ""
        if run.info.held_out
        else f", as the mean over the nodes' own {'images' if run.architecture.vision else 'texts'}"
    )
    if record.val_accuracy is not None:
        return f"{loss} and accuracy {record.val_accuracy:.1%}{mean}."
    in_bits = "" if bits is None else f", or {bits:.3f} bits per byte"
    return f"{loss} nats per token{mean}{in_bits}" + (", on the assistant's part of each chat." if run.is_chat else ".")


def _scores(run: Run, rounds: Sequence[RoundSummary]) -> list[str]:
    """Set a fine-tune against its base, if both were scored on the same text."""
    if not (run.info.base and run.info.held_out):
        return []
    columns: dict[str, Callable[[RoundSummary], str]] = {"Held-out loss": lambda each: f"{each.val_loss:.3f}"}
    if run.architecture.is_classifier:
        columns["Accuracy"] = lambda each: f"{each.val_accuracy or 0:.1%}"
    else:
        columns["Perplexity"] = lambda each: f"{math.exp(min(each.val_loss, 100)):.2f}"
    if run.info.sample_bytes_per_token:
        columns["Bits per byte"] = lambda each: f"{run.bits_per_byte(each.val_loss):.3f}"
    rows = [
        f"| {name} | {' | '.join(cell(each) for cell in columns.values())} |"
        for name, each in (("Before fine-tuning", rounds[0]), ("After", rounds[-1]))
    ]
    return ["## Scores", "", f"| | {' | '.join(columns)} |", "|:--|" + "--:|" * len(columns), *rows, ""]


def _base_name(run: Run) -> str:
    repo = run.info.base and run.info.base.repo
    return f"`{repo}`" if repo else _as_text(PurePosixPath(run.recipe.model.name).name)


def _contributors(members: Sequence[Member], all_steps: int) -> list[str]:
    steps = Counter[str]()
    for member in members:
        if member.latest.account and member.steps:
            steps[member.latest.account] += member.steps
    rows = [f"| {_as_text(name)} | {count:,} | {count / all_steps:.0%} |" for name, count in steps.most_common()]
    return ["## Contributors", "", "| Name | Steps | Share |", "|:--|--:|--:|", *rows, ""] if rows else []


def _header(run: Run, is_adapter: bool) -> list[str]:
    repo = run.info.base and run.info.base.repo
    return [
        "---",
        f"library_name: {'peft' if is_adapter else 'transformers'}",
        *([f'base_model: "{repo}"'] if repo else []),
        f"pipeline_tag: {run.architecture.task}",
        "tags:",
        "- swarmtrain",
        *(["- lora"] if is_adapter else []),
        "---",
    ]


def _introduction(run: Run, is_adapter: bool) -> str:
    model, base, seq_len = run.architecture, run.info.base, run.recipe.train.seq_len
    size = format_count(model.base_layout.size)
    if base is None:
        shape = run.recipe.shape
        return (
            f"# A {size}-parameter Llama, {MARK}\n\nWidth {shape.hidden_size}, depth {shape.num_hidden_layers}, a "
            f"vocabulary of {shape.vocab_size:,} and a context of {seq_len} tokens."
            + (" Each row of a layer's matrices is -1, 0 or 1 times a scale." if model.ternary else "")
        )
    name = _base_name(run)
    method = "All of them were trained"
    if model.lora:
        method = (
            f"{format_count(model.layout.size)} more, in LoRA adapters of rank {model.lora.rank} and alpha "
            f"{model.lora.alpha:g}{'' if is_adapter else ' that are merged in here'}, were trained"
            + (f" on the base rounded to {model.lora.base_bits} bits," if model.lora.base_bits else "")
        )
    return (
        f"# {'A LoRA adapter for' if is_adapter else 'A fine-tune of'} {name}, {MARK}\n\n"
        f"The base{f', at commit {base.commit},' if base.commit else ''} has {size} parameters, and its licence "
        f"applies. {method} {_trained_on(run)}."
    )


def _trained_on(run: Run) -> str:
    if classes := run.architecture.classes:
        more = f" and {len(classes) - _CLASSES_SHOWN:,} more" * (len(classes) > _CLASSES_SHOWN)
        return f"to tell {len(classes):,} classes apart: {', '.join(map(_as_text, classes[:_CLASSES_SHOWN]))}{more}"
    return "on chats with images" if run.architecture.vision else f"with a context of {run.recipe.train.seq_len} tokens"


def _usage(run: Run, is_adapter: bool) -> str:
    if run.architecture.vision and not is_adapter:
        return f'Load it with Transformers\' `pipeline("{run.architecture.task}", model=...)`.'
    if run.architecture.is_classifier:
        return (
            "Load the base with Transformers' `AutoModelForImageClassification`, with `labels.json` as `id2label` and "
            "`ignore_mismatched_sizes=True`. Then load this with PEFT's `PeftModel.from_pretrained`."
        )
    if run.architecture.vision:
        return (
            "Load the base with Transformers' `AutoModelForImageTextToText`, then this with PEFT's "
            "`PeftModel.from_pretrained` and with `AutoProcessor`."
        )
    if not is_adapter:
        loading = "Load it with Transformers' `AutoModelForCausalLM` and `AutoTokenizer`."
    elif run.info.base and run.info.base.repo:
        loading = "Load it with PEFT's `AutoPeftModelForCausalLM` and Transformers' `AutoTokenizer`."
    else:
        loading = (
            "Load the run's `base` folder with Transformers' `AutoModelForCausalLM`, then this one with PEFT's "
            "`PeftModel.from_pretrained` and with `AutoTokenizer`."
        )
    return loading + (" Write prompts with the tokenizer's `apply_chat_template`." if run.is_chat else "")


def _where_the_text_is(run: Run) -> str:
    if run.architecture.vision:
        return f"{what_the_store_holds(run.info).partition('. ')[0]}. An export holds none."
    if not run.recipe.data.local:
        return (
            "The run's store holds its training text in `data/`, as tokens that anyone who can read the store can "
            "decode. An export leaves that folder out."
        )
    held_out = " Anyone who can read the store can decode its held-out text." if run.info.held_out else ""
    return f"The training text stayed on the nodes' machines, though a model can repeat what it has learnt.{held_out}"


def _bar(fraction: float) -> str:
    return "█" * round(_BAR_WIDTH * fraction)


def _as_text(label: str) -> str:
    """Escape a label as character references, which mean nothing to Markdown or HTML but the characters."""
    return re.sub(r"[^\w ,()-]|_", lambda match: f"&#{ord(match[0])};", label)
