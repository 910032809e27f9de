"""A run with a few hundred weights and no engine: its loss is the distance from a target."""

import itertools
import secrets
from contextlib import closing

import numpy as np

from swarm.corpus.shards import Shard
from swarm.model.layout import Layout
from swarm.recipe import build_recipe
from swarm.run import paths
from swarm.run.inbox import Inbox
from swarm.run.merge import merge_round
from swarm.run.outboxes import Outboxes
from swarm.run.records import FORMAT, RunInfo, Sender
from swarm.run.run import hash_of
from swarm.run.setup.upload import create_run
from swarm.run.tensors import UpdateHeader, encode_delta, encode_update
from swarm.updates.codecs import chunks_of

STEP_TOKENS = 8
SHAPE = {
    "model.hidden_size": 2,
    "model.num_hidden_layers": 1,
    "model.num_attention_heads": 1,
    "model.num_key_value_heads": 1,
    "model.intermediate_size": 2,
    "model.vocab_size": 259,
    "train.seq_len": STEP_TOKENS,
    "train.batch_tokens": STEP_TOKENS,
    "train.weight_decay": 0,
}
LAYOUT = Layout(build_recipe(settings=SHAPE).shape)
TARGET = np.random.default_rng(1).standard_normal(LAYOUT.size, dtype=np.float32)
TOKENS = np.arange(100, dtype="<u2").tobytes()


def score(weights):
    error = weights - TARGET
    return 1 + float(error @ error) / error.size


def create(store, run_id=None, texts=(TOKENS,), run_format=FORMAT, **settings):
    """Settings are recipe keys with `__` for the dot."""
    shards = [Shard(hash_of(text), 100, "uint16") for text in texts]
    files = {paths.shard(hash_of(text)): text for text in texts}
    info = RunInfo(
        format=run_format,
        run_id=run_id or secrets.token_hex(8),
        recipe=build_recipe(settings=SHAPE | {key.replace("__", "."): value for key, value in settings.items()}),
        tokenizer_sha256=hash_of(b"{}"),
        end_of_text=("<|endoftext|>", 0),
        shards=shards,
        held_out=shards[0],
        sample_tokens=100,
        sample_bytes_per_token=2,
    )
    weights = info.recipe.architecture.layout.initial_weights(0)
    return create_run(store, info, b"{}", files.get, weights, score(weights[: LAYOUT.size]))


def node_id(name):
    return hash_of(name.encode())[: paths.NODE_ID_LENGTH]


def sender(name, *, leaving=False, speed=100.0, identity=None):
    identity = identity or node_id(name)
    return Sender(node=name, node_id=identity, hardware="toy", workers=1, tokens_per_second=speed, leaving=leaving)


def make_update(
    replica, name="a", *, delta=None, steps=10, base=None, run_id=None, leaving=False, speed=100.0, train_loss=1.0
):
    """Its id and bytes. By default it goes a twentieth of the way to the target."""
    base = replica.head.record.round if base is None else base
    header = UpdateHeader(
        id=paths.new_id(base, node_id(name), secrets.token_hex(6)),
        sender=sender(name, leaving=leaving, speed=speed),
        worker_steps=steps if isinstance(steps, dict) else {"worker-0": steps},
        train_loss=train_loss,
    )
    delta = (TARGET - replica.head.weights) / 20 if delta is None else delta
    return header.id, encode_update(
        run_id or replica.run.id, header, encode_delta(replica.run.format, chunks_of(delta))
    )


def send(replica, name="a", **options):
    update_id, content = make_update(replica, name, **options)
    Outboxes(replica.run).send(update_id, content)
    return update_id


def merge(replica, score=score, seconds=0.0):
    with closing(Inbox(replica.run, Outboxes(replica.run))) as inbox:
        return merge_round(replica, inbox, inbox.outboxes.arrivals(), score, itertools.count(0.0, seconds).__next__)


def kept(arrays, note):
    """A checkpoint as its file would hold it. The node goes on changing the arrays that it gives."""
    return {name: np.array(array) for name, array in arrays.items()}, note
