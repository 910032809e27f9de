"""A model's scores on its held-out data, on any other, and on tasks."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

import numpy as np

from swarm.corpus.batches import Batch, scoring_batch
from swarm.corpus.prepare import SCORED_TOKENS, stream_tokens
from swarm.corpus.sources import Sources
from swarm.corpus.tokenizer.codec import TextCodec
from swarm.engines.protocol import DEFAULT_COMPUTE, Compute
from swarm.errors import SwarmError
from swarm.model.layout import Tokens
from swarm.recipe import recipe_from_keys
from swarm.run.mix import reading_settings
from swarm.run.models import FixedModel, open_model
from swarm.run.opening import Address, device_for, retry
from swarm.run.run import Run
from swarm.run.scoring import held_out_rows, predictor_for

_ROWS_AT_ONCE = 8  # short calls, so that Ctrl-C is heard


@dataclass(frozen=True)
class Evaluation:
    """One round's scores on some text and on any tasks. The first two are None if only tasks were run."""

    loss: float | None  # nats per token
    bits_per_byte: float | None  # also None in an image task
    tokens: int  # or a classifier's examples
    round: int
    tasks: dict[str, dict[str, float]] = field(default_factory=dict)  # each one's metrics
    accuracy: float | None = None  # of a classifier


def evaluate(
    address: Address, round: int | str | None, keys: Mapping[str, object], tasks: Sequence[str], compute: Compute
) -> Evaluation:
    """Score a model on the text that `keys` name or else its held-out text, and on the harness's `tasks`."""
    if tasks and not find_spec("lm_eval"):
        raise SwarmError("--tasks needs lm-evaluation-harness. Install it with `pip install lm-eval`.")
    model = open_model(address, round)
    if not tasks:
        return evaluate_model(model, keys, compute)
    if model.run.architecture.vision:
        raise SwarmError("--tasks scores models of text, and this one reads images. Leave it out.")
    from swarm.inference.harness import run_tasks

    scores = run_tasks(model, tasks, compute)
    if "data.sources" in keys or model.run.info.held_out:
        return replace(evaluate_model(model, keys, compute), tasks=scores)
    return Evaluation(None, None, 0, model.head.record.round, scores)


def evaluate_model(model: FixedModel, keys: Mapping[str, object], compute: Compute = DEFAULT_COMPUTE) -> Evaluation:
    """Score a model on the data that these `data.*` keys name, or else on the held-out shard."""
    run = model.run
    if run.architecture.vision:
        from swarm.inference.image_evaluation import evaluate_images

        return evaluate_images(model, keys, compute)
    codec, seq_len = TextCodec(run.tokenizer), run.recipe.train.seq_len
    pieces: Iterable[Tokens]
    if "data.sources" in keys:
        settings = reading_settings(run, {key: value for key, value in keys.items() if key.startswith("data.")})
        if not run.is_stored and Sources(settings, codec, SCORED_TOKENS).has_chats:
            seq_len = run.context  # longer rows change no chat's loss, and cut fewer
        if "train.seq_len" in keys:
            seq_len = _checked_seq_len(run, keys["train.seq_len"])
        pieces = stream_tokens(settings, codec=codec, seq_len=seq_len, marks_starts=run.format > 1)
    else:
        pieces = [held_out_rows(run)]

    predictor = retry(lambda: predictor_for(run, seq_len, device=device_for(run), compute=compute))
    predictor.set_weights(model.head.weights)
    nats, tokens, text_bytes = 0.0, 0, 0
    for batch in _batches(pieces, seq_len):
        nats += predictor.loss(*batch)
        tokens += int((batch.targets >= 0).sum())
        text_bytes += codec.count_bytes(batch.targets)
    if not text_bytes:
        raise SwarmError("There is too little text to score. Give at least a few words.")
    return Evaluation(nats / tokens, nats / math.log(2) / text_bytes, tokens, model.head.record.round)


def _batches(pieces: Iterable[Tokens], seq_len: int) -> Iterator[Batch]:
    """The windows that one long array would give, wherever the pieces are cut."""
    span = _ROWS_AT_ONCE * seq_len
    rest = np.empty(0, np.int32)
    for piece in pieces:
        rest = np.concatenate([rest, piece])
        while len(rest) > span:
            yield scoring_batch(rest[: span + 1], seq_len)
            rest = rest[span:]
    if len(rest) > 1:
        yield scoring_batch(rest, seq_len)


def _checked_seq_len(run: Run, given: object) -> int:
    seq_len = recipe_from_keys({"train.seq_len": given, "train.batch_tokens": given}, base=run.recipe).train.seq_len
    if seq_len > run.full_context:
        raise SwarmError(f"train.seq_len is {seq_len}, but this model reads {run.full_context} tokens at most.")
    return seq_len
