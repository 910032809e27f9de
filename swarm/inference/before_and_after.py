"""What a fine-tune has changed in a model's answers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from swarm.corpus.batches import scoring_batch
from swarm.corpus.documents import Message
from swarm.errors import SwarmError
from swarm.inference.generation import Generator
from swarm.inference.sampling import Sampling
from swarm.run.replica import Replica
from swarm.run.scoring import held_out_rows
from swarm.run.snapshots import load_kept

_EXAMPLES, _ROWS_LOOKED_AT, _OPENING_TOKENS = 3, 12, 16
_GREEDY = Sampling(max_tokens=48, temperature=0)
_MARK = "7305190"  # stands for a message; a template leaves digits as they are


@dataclass(frozen=True)
class BeforeAndAfter:
    """A held-out prompt, and the greedy answers of the pretrained model and of the fine-tuned one."""

    prompt: str
    before: str
    after: str


def before_and_after(replica: Replica) -> list[BeforeAndAfter]:
    """Answer a few of a fine-tune's held-out prompts. There are none if they are local or have images."""
    run = replica.run
    if run.architecture.vision or not (run.info.base and run.info.held_out):
        return []
    try:
        first = (
            np.zeros_like(replica.head.weights) if run.architecture.lora else load_kept(run, replica.history, 0).weights
        )
    except SwarmError:
        return []
    generator, seq_len = Generator(run), run.recipe.train.seq_len
    prompts: list[tuple[int, ...]] = []
    for inputs, targets in zip(*scoring_batch(held_out_rows(run), seq_len, _ROWS_LOOKED_AT * seq_len), strict=True):
        if (scored := np.flatnonzero(targets >= 0)).size:
            prompts.append(tuple(inputs[: scored[0] + 1 if scored[0] else _OPENING_TOKENS].tolist()))
    chosen = sorted(dict.fromkeys(prompts), key=len)[:_EXAMPLES]
    before, after = (
        [generator.codec.decode(generator.tokens(weights, prompt, _GREEDY, in_chat=run.is_chat)) for prompt in chosen]
        for weights in (first, replica.head.weights)
    )
    return list(map(BeforeAndAfter, (_as_asked(generator, prompt) for prompt in chosen), before, after))


def _as_asked(generator: Generator, prompt: Sequence[int]) -> str:
    """Return a prompt's text, without what the template puts around a lone question."""
    text = generator.codec.decode(prompt)
    with suppress(SwarmError):
        if generator.is_chat:
            frame = generator.codec.decode(generator.chat_format.prompt([Message("user", _MARK)]))
            opening, _, closing = frame.partition(_MARK)
            return text.removeprefix(opening).rstrip().removesuffix(closing.rstrip())
    return text
