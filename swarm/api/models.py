"""Using a model: generating, scoring and exporting. In place of a store, each takes a model's folder or Hub id."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from swarm.engines.choice import checked_compute
from swarm.errors import SwarmError
from swarm.inference import evaluation
from swarm.inference.evaluation import Evaluation
from swarm.inference.generation import stream_text
from swarm.inference.sampling import Sampling
from swarm.recipe import gather_keys
from swarm.run.opening import Address
from swarm.run.publish.export import export_model


def generate(
    store: Address,
    prompt: str = "",
    *,
    max_tokens: int = Sampling.max_tokens,
    temperature: float = Sampling.temperature,
    top_p: float = Sampling.top_p,
    seed: int | None = None,
    chat: bool | None = None,
    image: Address | Sequence[Address] | None = None,
    threads: int | None = None,
    precision: str = "auto",
) -> str:
    """Return the text that the newest weights write after `prompt`.

    With `chat` the prompt is a user's message, and this is the answer. That is the default in a run trained on chats.
    `image` is a file, or several, that the prompt asks about. A classifier gives its likeliest classes, one to a line.
    It computes on one thread in fp32, unless `threads` or `precision` say otherwise; "int8" is the fastest.
    """
    sampling, compute = Sampling(max_tokens, temperature, top_p, seed), checked_compute(threads, precision)
    images = [image] if isinstance(image, str | os.PathLike) else image or ()
    return "".join(stream_text(store, prompt, sampling, chat, compute, images)[1])


def evaluate(
    store: Address,
    data: Address | Sequence[Address] | None = None,
    *,
    settings: Mapping[str, object] | None = None,
    round: int | str | None = None,
    tasks: str | Sequence[str] | None = None,
    threads: int | None = None,
    precision: str = "auto",
) -> Evaluation:
    """Score the newest weights on `data`, or on the held-out shard. `settings` takes `data.*` keys.

    With `data` it also takes `train.seq_len`.
    `round` is as for `export`. `tasks` are lm-evaluation-harness's, by name or as the paths of their YAML files.
    """
    keys = gather_keys(data=data, settings=settings)
    usable = {"train.seq_len"} if "data.sources" in keys else set()
    if others := [key for key in keys if not key.startswith("data.") and key not in usable]:
        raise SwarmError(
            f"{', '.join(others)} has no bearing on an evaluation. Only data.* keys do, and with --data train.seq_len."
        )
    names = [name.strip() for name in (tasks.split(",") if isinstance(tasks, str) else map(str, tasks or ()))]
    return evaluation.evaluate(
        store, round, keys, [*filter(None, dict.fromkeys(names))], checked_compute(threads, precision)
    )


def export(
    store: Address,
    folder: Address,
    *,
    round: int | str | None = None,
    format: str = "hf",
    quantize: str | None = None,
    public: bool = False,
) -> Any:
    """Write the model into `folder`, and return what to load.

    With `format` "hf" that is the folder, for `from_pretrained`. With "gguf" it is model.gguf in it, for llama.cpp,
    beside a Modelfile for Ollama.
    Both have any LoRA adapters merged in; "peft" gives the adapters alone.
    `round` is a round that is kept, or "best" for the lowest held-out loss. By default it is the newest, or in a
    damaged run the last that is intact. `quantize` is "q8_0" or "q4_0", for a GGUF file.
    `folder` may be hf://owner/repo or s3://bucket/prefix, and is then returned as text in place of a Path. A new repo
    is private unless `public` is set.
    """
    return export_model(store, folder, round, format, quantize, public=public)
