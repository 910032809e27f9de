"""Creating a run, or checking that the one in the store is the one that was asked for."""

import logging
import math
import secrets
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from swarm import home
from swarm.api.opening import Address, patiently
from swarm.api.status import Status, summarize
from swarm.corpus.batches import scoring_batch
from swarm.corpus.prepare import Corpus, prepare_corpus
from swarm.corpus.shards import Shard, decode_shard
from swarm.corpus.tokenizer import END_OF_TEXT, TextCodec
from swarm.errors import SwarmError
from swarm.files import explained_write
from swarm.model.layout import Layout
from swarm.node.capacity import Resources, place_workers
from swarm.node.node import MANY_PASSES
from swarm.recipe import Recipe, flatten, gather_keys, recipe_from_keys
from swarm.run.controls import as_keys, change_settings
from swarm.run.create import create_run, find_run
from swarm.run.history import read_history
from swarm.run.records import RunInfo
from swarm.run.run import Run, hash_of
from swarm.run.scoring import Scorer, sample_tokens
from swarm.stores import Store, open_store
from swarm.units import format_bytes, format_count

log = logging.getLogger(__name__)

_BUDGET_KEYS = {"train.tokens", "train.epochs"}
_ABANDONED_SECONDS = 2 * 86400
_UPLOAD_PATIENCE = 300.0


def init(
    store: Address,
    *,
    recipe: Address | None = None,
    data: Address | Sequence[Address] | None = None,
    model: str | None = None,
    tokens: int | str | None = None,
    epochs: float | None = None,
    settings: Mapping[str, object] | None = None,
) -> Status:
    """Create a run in `store` without training it.

    `recipe` is a TOML file; the other arguments override it, and `settings` takes any key, such as
    {"train.lr": 0.001}. If the run exists, whatever is given must agree with it, except for a larger budget.
    """
    keys = gather_keys(file=recipe, data=data, model=model, tokens=tokens, epochs=epochs, settings=settings)
    run = ensure_run(open_store(store), keys, Resources(workers=0))
    return summarize(run, read_history(run))


def ensure_run(store: Store, keys: Mapping[str, object], resources: Resources) -> Run:
    """A run that this machine has no room for with that many workers is not created."""
    run = find_run(store)
    if run is None:
        recipe = recipe_from_keys(keys)
        place_workers(recipe.architecture, recipe, resources)
        run = _create(store, recipe)
    _reconcile(run, keys)  # also after creating: a rival may have been first
    return run


def _create(store: Store, recipe: Recipe) -> Run:
    train, layout = recipe.train, Layout(recipe.shape)
    with _scratch_folder() as scratch:
        corpus = prepare_corpus(
            recipe.data.sources,
            encoding=recipe.data.encoding,
            vocab_size=recipe.shape.vocab_size,
            seq_len=train.seq_len,
            seed=train.seed,
            folder=Path(scratch),
            progress=lambda line: log.info("%s", line, extra={"passing": True}),
        )

        def read_shard(shard: Shard) -> bytes:
            return Path(scratch, shard.filename).read_bytes()

        codec = TextCodec(corpus.tokenizer_json)
        held_out = decode_shard(corpus.held_out, read_shard(corpus.held_out))
        sample = scoring_batch(held_out, train.seq_len, sample_tokens(recipe, 0))
        score, weights = Scorer(recipe, sample), layout.initial_weights(train.seed)
        info = RunInfo(
            run_id=secrets.token_hex(8),
            recipe=recipe,
            tokenizer_sha256=hash_of(corpus.tokenizer_json),
            end_of_text=(END_OF_TEXT, codec.end_of_text),
            shards=corpus.shards,
            held_out=corpus.held_out,
            sample_tokens=sample_tokens(recipe, 0),
            sample_bytes_per_token=max(1, codec.count_bytes(sample.targets)) / score.tokens,
        )
        if not math.isfinite(loss := score(weights)):
            raise SwarmError("This model's loss is not finite before any training. Check its `model` keys.")
        run = patiently(
            lambda: create_run(
                store,
                info,
                corpus.tokenizer_json,
                lambda path: Path(scratch, Path(path).name).read_bytes(),
                weights,
                loss,
            ),
            _UPLOAD_PATIENCE,
        )
    if run.id == info.run_id:
        _announce(run, corpus)
    return run


def _announce(run: Run, corpus: Corpus) -> None:
    tokens, budget = sum(shard.tokens for shard in corpus.shards), run.info.budget(run.recipe)
    log.info(
        "%s",
        f"Created {run.store.address}: {format_count(run.layout.size)} parameters, and "
        f"{format_count(tokens)} tokens from {format_bytes(corpus.text_bytes)} of text. "
        f"The budget of {format_count(budget)} tokens reads it {format_count(budget / tokens)} times.",
    )
    if budget / tokens > MANY_PASSES:
        log.warning("The model will memorise so little text. Add more, or try `swarm set STORE train.epochs=10`.")
    if corpus.skipped:
        log.warning("%d file(s) were passed over. `swarm data` shows which, and why.", len(corpus.skipped))


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Not the system's: that is often small, or in memory."""
    parent = home.cache_folder() / "preparing"
    with explained_write(parent):
        parent.mkdir(parents=True, exist_ok=True)
        for folder in parent.iterdir():
            with suppress(OSError):
                if time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:  # left by a kill
                    shutil.rmtree(folder)
        return tempfile.TemporaryDirectory(dir=parent)


def _reconcile(run: Run, keys: Mapping[str, object]) -> None:
    """A value agrees if it is the one that the run began with, or the one in force."""
    if not keys:
        return
    history = read_history(run)
    wanted = recipe_from_keys({"train.epochs": None, **keys}, base=run.recipe)
    original = flatten(run.recipe.model_dump())
    in_force = original | dict(as_keys(history.newest.settings))
    differing = {
        key: value
        for key, value in flatten(wanted.model_dump()).items()
        if key in keys.keys() - _BUDGET_KEYS and not _agrees(key, value, original[key]) and value != in_force[key]
    }
    budget = run.info.budget(wanted) if _BUDGET_KEYS & keys.keys() else history.newest.settings.tokens
    if budget == run.info.budget(run.recipe):
        budget = history.newest.settings.tokens
    if budget < history.newest.settings.tokens:
        differing["train.tokens"] = budget
    if differing:
        listed = "; ".join(f"{key} is {_shown(in_force[key])}, not {_shown(value)}" for key, value in differing.items())
        changeable = differing.keys() <= as_keys(history.newest.settings).keys()
        raise SwarmError(
            f"The run in {run.store.address} has another recipe: {listed}. Nothing was changed. Leave those options "
            f"out to resume it, or {'change them with `swarm set`' if changeable else 'name a new store'}."
        )
    if budget > history.newest.settings.tokens:
        change_settings(run, history, lambda now: now.model_copy(update={"tokens": max(budget, now.tokens)}))
        log.info("The budget is now %s tokens.", format_count(budget))


def _agrees(key: str, value: object, stored: object) -> bool:
    if key == "data.sources" and isinstance(value, tuple) and isinstance(stored, tuple):
        return {Path(source).resolve() for source in value} == {Path(source).resolve() for source in stored}
    return value == stored


def _shown(value: object) -> str:
    return (repr(list(value)) if value else "the built-in text") if isinstance(value, tuple) else repr(value)
