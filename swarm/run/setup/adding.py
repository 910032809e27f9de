"""More text for a run that exists: a node's own, or another source in its mix."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from swarm.corpus.chats.format import default_template
from swarm.corpus.prepare import prepare_corpus
from swarm.corpus.progress import show_progress
from swarm.corpus.shards import Prepared, Shard
from swarm.corpus.tokenizer.codec import TextCodec
from swarm.errors import SwarmError
from swarm.recipe.schema import MOST_SOURCES, DataSettings
from swarm.run import paths
from swarm.run.controls import change_mix
from swarm.run.history import History
from swarm.run.mix import reading_settings
from swarm.run.opening import UPLOAD_PATIENCE, retry
from swarm.run.records import Source, SourceFile
from swarm.run.run import Run, hash_of, to_json
from swarm.run.setup.upload import upload_files
from swarm.stores.visibility import is_public
from swarm.system.files import write_whole
from swarm.system.home import scratch_folder

log = logging.getLogger(__name__)


def prepare_for(
    run: Run, settings: DataSettings, folder: Path, *, hold_out: bool, with_validation: bool = False
) -> Prepared:
    """Prepare more data as the run's own was."""
    if run.architecture.vision:
        from swarm.run.setup.image_start import prepare_images_for

        settings = settings if with_validation else settings.model_copy(update={"validation": None})
        return prepare_images_for(run, settings, folder, hold_out=hold_out)
    train = run.recipe.train
    # All nodes must write chats alike, and as generation will.
    template = run.tokenizer.chat_template or default_template(TextCodec(run.tokenizer))
    return prepare_corpus(
        settings,
        vocab_size=run.architecture.vocab_size,
        seq_len=train.seq_len,
        seed=train.seed,
        folder=folder,
        progress=show_progress,
        tokenizer=replace(run.tokenizer, chat_template=template),
        tokens=None if train.epochs else train.tokens,
        hold_out=hold_out,
        marks_starts=run.format > 1,
    )


def write_source(
    names: Sequence[str], weight: float, shards: list[Shard], held_out: Shard | None, folder: Path
) -> Source:
    """Describe a source, and write the list of its shards into `folder`."""
    content = to_json(SourceFile(shards=shards, held_out=held_out))
    write_whole(folder / PurePosixPath(paths.source(hash_of(content))).name, content)
    name = ", ".join(name if "://" in name else Path(name).name or name for name in names) or "built-in text"
    tokens = sum(shard.tokens for shard in shards)
    return Source(
        name=name.encode(errors="replace").decode()[:100], weight=weight, tokens=tokens, index=hash_of(content)
    )


def _within(known: Sequence[str], added: Sequence[str]) -> str | None:
    """Return a known path that is one of the added ones, or lies in one."""
    return next(
        (name for name in known for new in added if Path(name).resolve().is_relative_to(Path(new).resolve())), None
    )


def add_source(run: Run, history: History, keys: Mapping[str, object], weight: float | None) -> None:
    """Add the text that these `data.*` keys name. Without a weight it is read as often as the rest, token for token."""
    if run.recipe.data.local:
        raise SwarmError("This run's text stays on its nodes (data.local). Give a node more with `swarm join --data`.")
    if run.format == 1:
        raise SwarmError("This run is older than `swarm add`. Go on from it in a new one, with --model and its store.")
    if is_public(run.store):
        log.warning("%s is public, so anyone can decode the text that is added.", run.store.address)
    settings = reading_settings(run, keys)
    if both := _within(run.recipe.data.validation or (), settings.sources):
        raise SwarmError(f"{both} is the run's held-out text (data.validation), so it must not be trained on.")
    if both := _within(run.recipe.data.sources, settings.sources):
        log.warning(
            "The run was made from %s. Any text that it has already is read twice, its held-out part too.", both
        )
    with scratch_folder() as scratch:
        corpus = prepare_for(run, settings, folder := Path(scratch), hold_out=True)
        first = write_source(run.recipe.data.sources, 1.0, run.info.shards, run.info.held_out, folder)
        added = write_source(settings.sources, 1.0, corpus.shards, corpus.held_out, folder)
        wanted = [paths.shard(shard.sha256) for shard in [*corpus.shards, corpus.held_out] if shard]
        wanted += [paths.source(source.index) for source in ([added] if run.info.mix else [first, added])]

        def read(path: str) -> bytes:
            return (folder / PurePosixPath(path).name).read_bytes()

        retry(lambda: upload_files(run.store, wanted, read, {}), UPLOAD_PATIENCE)

    def extend(mix: list[Source] | None) -> list[Source]:
        mix = mix or [first]
        if any(source.index == added.index for source in mix):
            log.info("The run has this text already. `swarm set STORE data.weights=...` changes its weight.")
            return mix
        if len(mix) >= MOST_SOURCES:
            raise SwarmError(f"A run can mix {MOST_SOURCES} sources at most. Add several paths in one command.")
        read_now = [source for source in mix if source.weight]
        by_size = added.tokens * sum(each.weight for each in read_now) / sum(each.tokens for each in read_now)
        return [*mix, added.model_copy(update={"weight": float(f"{by_size:.3g}") if weight is None else weight})]

    retry(lambda: change_mix(run, history, extend), UPLOAD_PATIENCE)
    for warning in corpus.warnings:
        log.warning("%s", warning)
    if corpus.chats and not run.is_chat:
        log.warning("The run was not created with chats, so its model answers only with `swarm generate --chat`.")
