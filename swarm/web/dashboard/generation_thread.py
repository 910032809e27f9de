"""All of a page's text generation, on one thread with one copy of the model, however many people ask."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from swarm.engines.protocol import Predictor
from swarm.errors import SwarmError
from swarm.inference.generation import Generator, decoder_for
from swarm.inference.image_prompts import image_in_url, likeliest_classes, question_about
from swarm.inference.sampling import Sampling
from swarm.model.layout import Vector
from swarm.node.live import LiveRun
from swarm.run.run import Run
from swarm.web.dashboard.conversation import Conversation

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageQuestion:
    """An image as a data URL, and any question about it."""

    url: str
    text: str


Prompt = str | Conversation | ImageQuestion | None  # None asks for one that suits the run

_SAMPLE_TOKENS = 80
_SAMPLE_SECONDS = 20.0
_SAMPLE_SHARE = 0.01  # of one core, at most
_MOMENT = 0.2


@dataclass
class Draft:
    """A text that other threads may read while it grows."""

    prompt: Prompt
    pieces: list[str] = field(default_factory=list)  # one for each token
    classes: list[tuple[str, float]] = field(default_factory=list)  # a classifier's answer
    round: int = 0
    forgotten: int = 0  # the oldest exchanges of a conversation, for which the model had no room
    prompt_tokens: int = 0  # of a text to continue
    context: int = 0  # how many of those the model can read
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    ran_out_of_time: bool = False
    is_wanted: bool = True

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def question(self) -> str | None:
        return self.prompt.message if isinstance(self.prompt, Conversation) else None


class GenerationThread:
    """Generates visitors' texts and the page's sample, one after another."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "generation")
        self._model: tuple[str, Generator | Predictor] | None = None  # with its run's id
        self._is_closed = False
        self._sample: Draft | None = None
        self._sampling: tuple[Draft, Future[None]] | None = None
        self._sampled_weights = ""
        self._sampled_at = 0.0

    def begin(self, live: LiveRun, prompt: Prompt, sampling: Sampling, seconds: float) -> tuple[Draft, Future[None]]:
        draft = Draft(prompt)
        return draft, self._thread.submit(self._write, live, draft, sampling, seconds)

    def sample(self, live: LiveRun) -> Draft | None:
        """The newest finished sample. For newer weights it starts another, and waits only a moment for that."""
        record, now = live.replica.head.record, time.monotonic()
        is_affordable = not self._sample or (now - self._sampled_at) * _SAMPLE_SHARE >= self._sample.cpu_seconds
        if not self._sampling and record.steps and record.weights_sha256 != self._sampled_weights and is_affordable:
            self._sampled_weights, self._sampled_at = record.weights_sha256, now
            sampling = Sampling(max_tokens=_SAMPLE_TOKENS, temperature=0.7, seed=record.round)
            self._sampling = self.begin(live, None, sampling, _SAMPLE_SECONDS)
            wait([self._sampling[1]], _MOMENT)
        if self._sampling and self._sampling[1].done():
            (draft, writing), self._sampling = self._sampling, None
            if error := writing.exception():  # the rest of the page is still worth showing
                log.warning("No sample could be written: %s", error)
            else:
                self._sample = draft
        return self._sample

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown(wait=False)

    def _write(self, live: LiveRun, draft: Draft, sampling: Sampling, seconds: float) -> None:
        if self._is_closed or not draft.is_wanted:
            return
        run, is_image = live.run, isinstance(draft.prompt, ImageQuestion)
        if self._model is None or self._model[0] != run.id:
            self._model = run.id, decoder_for(run, run.context) if run.architecture.is_classifier else Generator(run)
        head, start, cpu_start = live.replica.head, time.monotonic(), time.thread_time()
        draft.round = head.record.round
        for piece in _pieces(self._model[1], run, head.weights, draft, sampling):
            draft.pieces.append(piece)
            draft.seconds = time.monotonic() - start
            if is_image and len(draft.pieces) == 1:  # reading an image cannot be cut short, and may take all the time
                seconds += draft.seconds
            draft.ran_out_of_time = draft.seconds > seconds
            if draft.ran_out_of_time or self._is_closed or not draft.is_wanted:
                break
        draft.seconds, draft.cpu_seconds = time.monotonic() - start, time.thread_time() - cpu_start


def _pieces(
    generator: Generator | Predictor, run: Run, weights: Vector, draft: Draft, sampling: Sampling
) -> Iterator[str]:
    context = run.context
    if isinstance(draft.prompt, ImageQuestion):
        image = image_in_url(draft.prompt.url, run.architecture)
        if isinstance(generator, Generator):
            return generator.chat(weights, [question_about([image], draft.prompt.text)], sampling)
        generator.set_weights(weights)
        draft.classes = likeliest_classes(generator, run.architecture.classes, image)
        return iter(())
    if not isinstance(generator, Generator):
        raise SwarmError("This model classifies images, and writes no text.")
    if draft.prompt is None:
        draft.prompt = Conversation(message=generator.sample_prompt) if generator.is_chat else generator.sample_prompt
    if isinstance(draft.prompt, str):
        draft.prompt_tokens, draft.context = generator.length(draft.prompt), context
        return generator.stream(weights, draft.prompt, sampling)
    messages, draft.forgotten = draft.prompt.fitting(generator.chat_format, context, sampling.max_tokens)
    return generator.chat(weights, messages, sampling)
