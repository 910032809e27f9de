"""Generating text with a run's model."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from swarm.corpus.chats.format import ChatFormat
from swarm.corpus.documents import Message
from swarm.corpus.tokenizer.codec import TextCodec
from swarm.engines.protocol import DEFAULT_COMPUTE, Compute, Predictor
from swarm.errors import SwarmError
from swarm.inference.decoding import PROMPT_TOKENS_AT_ONCE, Decoding
from swarm.inference.sampling import Sampling
from swarm.model.layout import Vector
from swarm.run.models import FixedModel, open_model
from swarm.run.opening import Address, device_for, retry
from swarm.run.run import Run
from swarm.run.scoring import predictor_for

if TYPE_CHECKING:
    from swarm.corpus.images.chats import ImageTokens

log = logging.getLogger(__name__)


class Generator:
    """Generates text with a run's model, one text at a time. It reads `context` tokens, or else `run.context`."""

    def __init__(self, run: Run, device: str = "cpu", compute: Compute = DEFAULT_COMPUTE, context: int = 0) -> None:
        self.codec = TextCodec(run.tokenizer)
        self.is_chat, self._architecture = run.is_chat, run.architecture
        self._context, self._stop_tokens = context or run.context, run.stop_tokens
        self._predictor = decoder_for(run, self._context, device, compute)
        self._weights: Vector | None = None

    @cached_property
    def sample_prompt(self) -> str:
        """A prompt that suits the run. A tokenizer with no token for "The" was not trained on English."""
        if self.is_chat:
            return "What can you help me with?"
        return "The" if 1 in map(len, self.codec.encode_literally(["The", " The"])) else ""

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.codec)

    @cached_property
    def _image_tokens(self) -> "ImageTokens":
        from swarm.corpus.images.chats import ImageTokens

        return ImageTokens(self._architecture, self.codec)

    def stream(self, weights: Vector, prompt: str, sampling: Sampling) -> Iterator[str]:
        """Continue a prompt, yielding a piece for each token until end-of-text. Mid-character, a piece is empty."""
        _check_unicode(prompt)
        tokens = self.tokens(weights, self.codec.encode(prompt), sampling)
        yield from map(self.codec.stream(opening=not prompt), tokens)

    def chat(self, weights: Vector, messages: Sequence[Message], sampling: Sampling) -> Iterator[str]:
        """Yield the assistant's next turn, in pieces as from `stream`."""
        for message in messages:
            _check_unicode(message.content)
        prompt, images = self.chat_format.prompt(messages), [image for each in messages for image in each.images]
        if images and len(prompt := self._image_tokens.expand(prompt, images)) >= self._context:
            raise SwarmError(
                f"With its images the prompt has {len(prompt):,} tokens, and the model reads {self._context:,}."
            )
        tokens = self.tokens(weights, prompt, sampling, in_chat=True, images=images)
        yield from map(self.codec.stream(opening=True), tokens)

    def length(self, prompt: str | Sequence[Message]) -> int:
        """Count a prompt's tokens. Of more than the run's context, the model reads only the last."""
        for text in [prompt] if isinstance(prompt, str) else [message.content for message in prompt]:
            _check_unicode(text)
        return len(self.codec.encode(prompt) if isinstance(prompt, str) else self.chat_format.prompt(prompt))

    def tokens(
        self,
        weights: Vector,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        in_chat: bool = False,
        images: Sequence[bytes] = (),
    ) -> Iterator[int]:
        """The tokens that follow `prompt`, up to but not including one that ends the text or the turn."""
        if weights is not self._weights:
            self._predictor.set_weights(weights)
            self._weights = weights
        stop_tokens = self._stop_tokens | self.chat_format.stop_tokens if in_chat else self._stop_tokens
        text = Decoding(
            prompt or [self.codec.end_of_text],
            sampling,
            context=self._context,
            vocabulary=self.codec.size,
            stop_tokens=stop_tokens,
            images=images,
        )
        while not text.is_done:
            if (token := text.take(self._predictor.decode([text.feed()])[0])) is not None:
                yield token


def decoder_for(run: Run, context: int, device: str = "cpu", compute: Compute = DEFAULT_COMPUTE) -> Predictor:
    """Make a predictor for texts of up to `context` tokens."""
    return predictor_for(run, min(context, PROMPT_TOKENS_AT_ONCE), device=device, compute=compute, context=context)


def stream_text(
    store: Address,
    prompt: str,
    sampling: Sampling,
    chat: bool | None,
    compute: Compute = DEFAULT_COMPUTE,
    images: Sequence[Address] = (),
) -> tuple[bool, Iterator[str]]:
    """Generate from a model, or a run's newest weights. Return whether the text is an answer, and its pieces."""
    model = open_model(store)
    run, weights = model.run, model.head.weights
    if images or run.architecture.is_classifier:
        return True, _about_images(model, prompt, sampling, compute, images)
    is_answer = run.is_chat if chat is None else chat
    if is_answer and not prompt.strip():
        raise SwarmError("A chat needs a message to answer. Give a prompt, or use --no-chat for free text.")
    generator = retry(lambda: Generator(run, device_for(run), compute, run.full_context))
    messages = [Message("user", prompt)]
    if (length := generator.length(messages if is_answer else prompt)) > run.full_context:
        log.warning("The prompt has %d tokens, and the model reads only the last %d.", length, run.full_context)
    if is_answer:
        return True, generator.chat(weights, messages, sampling)
    return False, generator.stream(weights, prompt, sampling)


def _about_images(
    model: FixedModel, prompt: str, sampling: Sampling, compute: Compute, paths: Sequence[Address]
) -> Iterator[str]:
    from swarm.inference.image_prompts import image_in_file, likeliest_classes, question_about

    run, weights = model.run, model.head.weights
    images = [image_in_file(path, run.architecture) for path in paths]
    if not run.architecture.is_classifier:
        generator = retry(lambda: Generator(run, device_for(run), compute, run.full_context))
        return generator.chat(weights, [question_about(images, prompt)], sampling)
    if len(images) != 1:
        raise SwarmError("This model classifies images, and writes no text. Give it one with --image PATH.")
    predictor = retry(lambda: decoder_for(run, run.context, device_for(run), compute))
    predictor.set_weights(weights)
    classes = likeliest_classes(predictor, run.architecture.classes, images[0])
    return iter(["\n".join(f"{name}: {probability:.1%}" for name, probability in classes)])


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SwarmError("The prompt is not valid Unicode text. Check the terminal's encoding.") from None
