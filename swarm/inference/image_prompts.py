"""Asking a model about images: from a file or a data URL to a prompt, or to a classifier's answer."""

import os
from collections.abc import Callable, Sequence

import numpy as np

from swarm.corpus.documents import IMAGE, Message
from swarm.engines.protocol import Feed, KvCache, Predictor
from swarm.errors import SwarmError
from swarm.model.architecture import Architecture
from swarm.model.pixels import UnusableImage, from_data_url, read_image_file, whole_image
from swarm.system.files import user_path

_CLASSES_SHOWN = 5


def image_in_file(path: str | os.PathLike[str], architecture: Architecture) -> bytes:
    return _checked(lambda: read_image_file(user_path(path)), os.fspath(path), architecture)


def image_in_url(url: str, architecture: Architecture) -> bytes:
    """Take an image from someone who may name no file or address."""
    return _checked(lambda: from_data_url(url), "the image", architecture)


def question_about(images: Sequence[bytes], text: str) -> Message:
    return Message("user", IMAGE * len(images) + text, images=tuple(images))


def likeliest_classes(predictor: Predictor, classes: Sequence[str], image: bytes) -> list[tuple[str, float]]:
    """Return a classifier's likeliest classes for an image, with their probabilities."""
    logits = predictor.decode([Feed(KvCache(images=[image]), [len(classes)])])[0][0, :-1].astype(np.float64)
    odds = np.exp(logits - logits.max())
    return [(classes[each], odds[each] / odds.sum()) for each in np.argsort(-odds, kind="stable")[:_CLASSES_SHOWN]]


def _checked(read: Callable[[], bytes], name: str, architecture: Architecture) -> bytes:
    if architecture.vision is None:
        raise SwarmError("This model reads only text. Leave the image out.")
    try:
        return whole_image(read(), architecture.vision.edge)
    except UnusableImage as reason:
        raise SwarmError(f"Cannot use {name}: {reason}.") from None
