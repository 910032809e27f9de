"""Transformers' Llama with AdamW on two cores, by threads or by DistributedDataParallel, in real time.

Compiling and scoring are not on its clock. The learning rate follows the time, so that it ends as the time does.
"""

import json
import os
import time
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from benchmarks.learning.trial import POINTS, Curve, Trial
from benchmarks.speed.pytorch import KEEP_MEMORY, Configuration, llama, training_step
from swarm.engines.pytorch.hardware import has_bf16
from swarm.model.layout import Vector
from swarm.run.replica import Replica
from swarm.run.scoring import Scorer

CORES = 2
_RESULT = "pytorch.json"
_WARMING_STEPS = 3


def pytorch(trial: Trial, processes: int, seconds: float) -> Curve:
    with mock.patch.dict(os.environ, KEEP_MEMORY):
        torch.multiprocessing.spawn(_train, (trial.folder, processes, seconds), nprocs=processes)
    return Curve(**json.loads((trial.folder / _RESULT).read_text()))


def _train(rank: int, folder: Path, processes: int, seconds: float) -> None:
    trial = Trial.open(folder)
    run, recipe = trial.run, trial.run.recipe
    model = llama(recipe.shape, Replica(run).head.weights)
    torch.set_num_threads(CORES // processes)
    options = distributed.ProcessGroupGloo._Options()
    options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    group = distributed.FileStore(str(folder / "group"), processes)
    distributed.init_process_group("gloo", store=group, rank=rank, world_size=processes, pg_options=options)
    shared = (
        DistributedDataParallel(model, forward_sync_buffers=False, gradient_as_bucket_view=True)
        if processes > 1
        else model
    )
    step = training_step(shared, recipe.optimizer, Configuration(bf16=has_bf16(torch.device("cpu")), compiled=True))
    batches = trial.batches("node-0", recipe.rows // processes)
    for index in range(_WARMING_STEPS):
        step(*batches.batch(index), 0.0)

    def weights() -> Vector:
        return run.layout.flatten({name: tensor.detach().numpy() for name, tensor in model.named_parameters()})

    kept: list[tuple[float, int, Vector]] = []
    steps, started, elapsed = 0, time.monotonic(), torch.zeros(1)
    while elapsed.item() < seconds:
        rate = trial.rate_at(elapsed.item() / seconds) * trial.warmth(steps)
        step(*batches.batch(steps * processes + rank), rate)
        steps += 1
        distributed.broadcast(elapsed.fill_(time.monotonic() - started), src=0)
        if elapsed.item() >= seconds * (len(kept) + 1) / POINTS:
            kept.append((elapsed.item(), steps * recipe.train.batch_tokens, weights()))
    distributed.destroy_process_group()
    if rank == 0:
        times, tokens, states = zip(*kept, strict=True)
        curve = Curve(list(times), list(tokens), list(map(Scorer.for_run(run), states)), trial.final_loss(weights()))
        (folder / _RESULT).write_text(json.dumps(asdict(curve)))
