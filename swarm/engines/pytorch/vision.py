"""The engine and the predictor of the image tasks. Their batches' inputs are Examples."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.modules.batchnorm import _BatchNorm

from swarm.engines.memory import examples_in_a_pass
from swarm.engines.protocol import BatchScore, Feed, Interrupted, KvCache, Predictor
from swarm.engines.pytorch.assembly import recompute_activations
from swarm.engines.pytorch.engine import TorchTrainer
from swarm.engines.pytorch.flat import Flat
from swarm.engines.pytorch.hardware import MicroBatch, loading_onto, open_device, predicts_in_bf16
from swarm.engines.pytorch.vision_networks import Classifier, vision_network
from swarm.model.architecture import Architecture
from swarm.model.examples import Example
from swarm.model.layout import Tokens, Vector
from swarm.model.optimizer import Optimizer

log = logging.getLogger(__name__)

_SCORED_AT_ONCE = 8


class VisionEngine(TorchTrainer):
    """An Engine for an image task. Batch norms follow the batches, unless LoRA keeps the backbone as it is."""

    def __init__(
        self,
        architecture: Architecture,
        optimizer: Optimizer,
        rows: int,
        frozen: Vector | None = None,
        device: str = "cpu",
        *,
        bf16: bool | None = None,
        recomputes: bool = False,
    ) -> None:
        super().__init__(architecture, optimizer, device, bf16)
        tensors = self._optimizer.weights.tensors
        with loading_onto(self._device):
            self._network = network = vision_network(architecture, tensors, frozen, self._device, bf16=self._bf16)
        self._collect_gradients(network.parameters)
        self._statistics = [tensor for name, tensor in tensors.items() if name not in network.parameters]
        self._norms = [each for each in network.model.modules() if isinstance(each, _BatchNorm) and self._statistics]
        if recomputes and not self._norms:  # or they would count each batch twice
            recompute_activations(network.model)
        self._micro_batch = MicroBatch(self._device, rows, most=examples_in_a_pass(architecture, rows, device))
        self._is_interrupted = False
        log.info("Training on %s in %s, %d example(s) at a time.", device, self.precision, self._micro_batch.rows)

    def step(self, inputs: NDArray[Any], targets: Tokens, learning_rate: float) -> float:
        self._before, loss = [tensor.clone() for tensor in self._statistics], float("nan")
        try:
            loss = super().step(inputs, targets, learning_rate)
        finally:
            if not np.isfinite(loss):
                self._restore_statistics()
        return loss

    def interrupt(self) -> None:
        self._is_interrupted = True

    def _summed_loss(self, inputs: NDArray[Any], targets: Tokens) -> torch.Tensor:
        def run(rows: int) -> torch.Tensor:
            self._optimizer.gradient.values.zero_()
            self._restore_statistics()
            return torch.stack([self._pass(part) for part in _parts(inputs, rows)]).sum()

        return self._micro_batch.fit(run)

    def _pass(self, examples: Sequence[Example]) -> torch.Tensor:
        if self._is_interrupted:
            raise Interrupted
        for norm in self._norms:
            norm.train(len(examples) > 1)  # one example has no variance
        with torch.enable_grad():
            loss = self._network.score(examples)[0]
            loss.backward()  # type: ignore[no-untyped-call]
        return loss.detach()

    def _restore_statistics(self) -> None:
        for tensor, before in zip(self._statistics, self._before, strict=True):
            tensor.copy_(before)


class VisionPredictor(Predictor):
    """A Predictor for an image task.

    A classifier decodes as a model whose tokens are its classes and one more: it writes a class, and then that one.
    """

    def __init__(
        self, architecture: Architecture, frozen: Vector | None = None, device: str = "cpu", *, only_fp32: bool = False
    ) -> None:
        where, layout = open_device(device), architecture.layout
        bf16 = not only_fp32 and predicts_in_bf16(architecture, where)
        with loading_onto(where):
            self._weights = Flat(layout, [tensor.name for tensor in layout.tensors], where)
            self._network = vision_network(architecture, self._weights.tensors, frozen, where, bf16=bf16)
        rows = _SCORED_AT_ONCE if architecture.is_classifier else 1
        self._micro_batch, self._own_text = MicroBatch(where, rows, most=rows), KvCache()
        self._classes = len(architecture.classes)

    def set_weights(self, weights: Vector) -> None:
        self._weights.write(weights)
        self._own_text = KvCache()

    def loss(self, inputs: NDArray[Any], targets: Tokens) -> float:
        return self.score(inputs, targets).nats

    @torch.no_grad()
    def score(self, inputs: NDArray[Any], targets: Tokens) -> BatchScore:
        parts = self._micro_batch.fit(lambda rows: list(map(self._network.score, _parts(inputs, rows))))
        correct = sum(int(count) for _, count in parts) if self._classes else None
        return BatchScore(sum(float(loss) for loss, _ in parts), correct)

    @torch.no_grad()
    def decode(self, feeds: Sequence[Feed]) -> list[Vector]:
        return list(map(self._append, feeds))

    def _append(self, feed: Feed) -> Vector:
        cache, network, held = feed.cache, self._network, len(feed.cache.tokens)
        cache.tokens = [*cache.tokens, *feed.tokens]
        if not feed.scored:  # an image must be read whole, so the prompt waits until it is all here
            return np.empty((0, 0), np.float32)
        if isinstance(network, Classifier):
            logits = np.full((1, self._classes + 1), -1e9, np.float32)
            if held:
                logits[0, -1] = 0
            else:
                logits[0, :-1] = network.logits(cache.images[-1:])[0].cpu().numpy()
            return logits
        past, length = cache.state or (None, 0)
        if past is None or length != held or len(feed.tokens) > 1:
            scores, past = network.decode(cache.tokens, cache.images, None, feed.scored)
        else:
            scores, past = network.decode(feed.tokens, (), past, 1)
        cache.state = past, len(cache.tokens)
        return np.array(scores.cpu().numpy())


def _parts(examples: NDArray[Any], rows: int) -> Iterator[list[Example]]:
    return (examples[first : first + rows].tolist() for first in range(0, len(examples), rows))
