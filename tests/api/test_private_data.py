"""Text that stays on its machine: `join --data`, `data.local` and `data.validation`."""

import json
import logging
import shutil

import numpy as np
import pytest
from huggingface_hub import HfApi

import swarm
from swarm.corpus.tokenizer.codec import TextCodec
from swarm.node.boost import boost
from swarm.node.lifecycle import open_node
from swarm.node.options import node_options
from swarm.run.opening import run_at
from swarm.run.replica import Replica
from swarm.run.scoring import held_out_rows
from swarm.run.setup import adding
from swarm.stores.folder import FolderStore
from tests.commands import MICRO, sentences, wait_for
from tests.pretrained import TEMPLATE, colour_chat, save_llama

SECRET = "The vault in Quixby opens with 73914 and a brass key"
NAMES = ("diary-of-zq", "letters-of-xv")


@pytest.fixture
def local(trained):
    """The settings of a local run, with another run's tokenizer."""
    return MICRO | {"data.local": True, "data.tokenizer": trained}


@pytest.fixture
def tokenizings(monkeypatch):
    """The sources of each tokenizing that a node does."""
    calls, real = [], adding.prepare_corpus

    def counted(settings, **options):
        calls.append(settings.sources)
        return real(settings, **options)

    monkeypatch.setattr(adding, "prepare_corpus", counted)
    return calls


def save_text(path, seed=0):
    path.write_text("".join(f"{sentences(30, 100 * seed + n)}{SECRET}.\n" for n in range(40)))
    return path


def save_chats(path, seed=0):
    told = [{"role": "user", "content": "?"}, {"role": "assistant", "content": f"{SECRET}."}]
    chats = [colour_chat("sky", 1000 * seed + n) if n % 4 else told for n in range(200)]
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path


def files_with_the_secret(folder, store):
    """Those that hold it as text, or as tokens in any of a shard's types, scored or not."""
    [tokens] = TextCodec(run_at(store).tokenizer).encode_literally([SECRET])
    middle = np.array(tokens[3:-3])  # its ends may be joined with their neighbours
    forms = [
        b"Quixby",
        middle.astype("<u2").tobytes(),
        middle.astype("<i4").tobytes(),
        (~middle).astype("<i4").tobytes(),
    ]
    return [path for path in folder.rglob("*") if path.is_file() and any(form in path.read_bytes() for form in forms)]


@pytest.mark.parametrize("is_lora", [False, True], ids=["from-scratch", "lora"])
@pytest.mark.parametrize(("save", "suffix"), [(save_text, "txt"), (save_chats, "jsonl")], ids=["text", "chats"])
def test_a_planted_sentence_is_nowhere_in_the_store(tmp_path, local, save, suffix, is_lora, monkeypatch):
    store, work = tmp_path / "run", tmp_path / "work"
    first, second = (save(tmp_path / f"{name}.{suffix}", seed) for seed, name in enumerate(NAMES))
    recipe = {"settings": local | {"train.seq_len": 128}}
    if is_lora:
        base = save_llama(tmp_path / "base", chat_template=TEMPLATE)
        recipe = {"model": base, "settings": {"model.lora_rank": 4, "train.batch_tokens": 128, "data.local": True}}
    # What is removed during the run, such as updates, counts too.
    seen, real_put = tmp_path / "seen", FolderStore.put
    monkeypatch.setattr(
        FolderStore, "put", lambda self, files: (real_put(FolderStore(str(seen)), files), real_put(self, files))
    )
    seen.mkdir()

    swarm.train(store, data=first, tokens="1M", workers=1, rounds=1, name="a", workdir=work / "a", **recipe)
    status = swarm.join(store, data=second, workers=1, rounds=2, name="b", workdir=work / "b")

    assert {node.name for node in status.nodes if node.steps} == {"a", "b"}
    assert status.val_loss < status.rounds[0].val_loss
    assert files_with_the_secret(work / "a", store) and files_with_the_secret(work / "b", store)
    assert list(seen.glob("updates/*"))
    for folder in store, seen:
        assert files_with_the_secret(folder, store) == []
        assert not list(folder.glob("data/*.bin"))
        everything = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
        assert not [name for name in NAMES if name.encode() in everything]
    assert run_at(store).is_chat == (save is save_chats)
    assert "stayed on the nodes' machines" in (store / "README.md").read_text()


@pytest.mark.parametrize(("save", "suffix"), [(save_text, "txt"), (save_chats, "jsonl")], ids=["text", "chats"])
def test_an_ordinary_store_holds_its_text_and_says_so(tmp_path, local, save, suffix, caplog):
    caplog.set_level(logging.INFO, "swarm")
    store, settings = tmp_path / "run", local | {"data.local": False, "train.seq_len": 128}
    swarm.init(store, data=save(tmp_path / f"a.{suffix}"), settings=settings)
    assert files_with_the_secret(store, store)
    assert "anyone who can read it can decode" in caplog.text
    assert "anyone who can read the store can decode" in (store / "README.md").read_text()
    assert "is public" not in caplog.text


def test_a_public_repo_is_pointed_out_at_creation_and_on_resuming(hub, text_file, caplog):
    def warnings():
        caplog.clear()
        swarm.init("hf://me/run", data=text_file, settings=MICRO)
        return caplog.text.count("hf://me/run is public: anyone can download the run's tokens")

    HfApi().create_repo("me/run", private=False)
    assert [warnings(), warnings()] == [1, 1]
    HfApi().update_repo_settings("me/run", private=True)
    assert warnings() == 0


def test_a_node_with_its_own_text_can_join_an_ordinary_run(tmp_path, trained):
    store = shutil.copytree(trained, tmp_path / "run")
    swarm.configure(store, {"train.tokens": "1M"})
    shared, mine = sorted(store.glob("data/*")), save_text(tmp_path / "mine.txt")
    (tmp_path / "secret.txt").write_text(f"{SECRET}.\n" * 3)
    before = swarm.evaluate(store, tmp_path / "secret.txt").loss
    status = swarm.join(store, data=mine, workers=1, rounds=2, workdir=tmp_path / "work")
    assert swarm.evaluate(store, tmp_path / "secret.txt").loss < 0.7 * before
    assert sorted(store.glob("data/*")) == shared
    assert files_with_the_secret(store, store) == []
    assert status.val_bits_per_byte > 0


@pytest.fixture
def unlike_texts(tmp_path):
    (tmp_path / "noise.txt").write_text(np.random.default_rng(0).bytes(30_000).hex())
    return {"easy": save_text(tmp_path / "easy.txt"), "hard": tmp_path / "noise.txt"}


@pytest.mark.slow
def test_a_node_reports_the_heads_loss_on_its_own_text(tmp_path, local, unlike_texts, cli):
    store = tmp_path / "run"
    swarm.train(store, data=unlike_texts["easy"], tokens="50K", settings=local, workers=1, name="easy")
    expected = {name: swarm.evaluate(store, path).loss for name, path in unlike_texts.items()}
    assert expected["hard"] > 2 * expected["easy"]
    swarm.configure(store, {"train.tokens": "1M"})
    status = swarm.join(store, data=unlike_texts["hard"], workers=1, rounds=1, name="hard", workdir=tmp_path / "work")
    [reported] = [node.val_loss for node in status.nodes if node.name == "hard"]
    assert reported == pytest.approx(expected["hard"], rel=0.05)
    assert status.val_bits_per_byte is None
    shown = cli.stdout("status", store)
    assert "the mean over the nodes' own texts" in shown
    assert f"{reported:.3f}" in shown


@pytest.mark.slow
def test_nodes_with_unlike_texts_do_not_refuse_each_other(tmp_path, local, unlike_texts):
    store = tmp_path / "run"
    swarm.init(store, tokens="1B", settings=local | {"merge.round_seconds": 1})
    nodes = [
        open_node(store, node_options(1, name=name).with_own_text({"data.sources": [str(path)]}))
        for name, path in unlike_texts.items()
    ]
    try:
        for node in nodes:
            node.start()
        wait_for(lambda: sum(len(each.updates) == 2 for each in nodes[0].replica.history.rounds) >= 3)
        swarm.stop(store)
    finally:
        for node in nodes:
            node.stop()
        assert all(node.wait(120) for node in nodes)
    assert all(update.accepted for each in swarm.status(store).rounds for update in each.updates)


def test_text_is_tokenized_again_only_if_it_has_changed_or_its_tokens_are_gone(tmp_path, local, tokenizings):
    store, text, work = tmp_path / "run", save_text(tmp_path / "a.txt"), tmp_path / "work"

    def train():
        tokenizings.clear()
        swarm.train(store, data=text, tokens="10M", settings=local, workers=1, duration=0.3, workdir=work)
        return len(tokenizings), {path.name for path in work.rglob("*.bin")}

    count, shards = train()
    assert (count, len(shards)) == (0, 2)  # it took over those that the run was created with
    assert train() == (0, shards)
    next(work.rglob("*.bin")).unlink()
    assert train() == (1, shards)
    save_text(text, seed=1)
    count, others = train()
    assert (count, len(others), others & shards) == (1, 2, set())


def test_a_shard_that_is_damaged_on_the_node_is_made_again(tmp_path, local, tokenizings):
    store, text, work = tmp_path / "run", save_text(tmp_path / "a.txt"), tmp_path / "work"
    swarm.train(store, data=text, tokens="1M", settings=local, workers=1, duration=0.1, workdir=work)
    shard = max(work.rglob("*.bin"), key=lambda path: path.stat().st_size)
    whole, steps = shard.read_bytes(), swarm.status(store).steps
    shard.write_bytes(whole[::-1])
    assert swarm.join(store, data=text, workers=1, rounds=1, workdir=work).steps > steps
    assert (len(tokenizings), shard.read_bytes()) == (1, whole)


def test_a_run_with_no_text_says_what_each_command_needs(tmp_path, local, cli):
    store = tmp_path / "run"
    flags = [f"--set={key}={value}" for key, value in local.items()]
    assert "--data PATH" in cli.run("init", store, *flags)
    for command in [swarm.join, swarm.train, lambda store: swarm.join(store, when_idle=True)]:
        with pytest.raises(swarm.SwarmError, match=r"each node brings its own.*swarm join \S+ --data PATH"):
            command(store)
    with pytest.raises(swarm.SwarmError, match=r"swarm eval \S+ --data PATH"):
        swarm.evaluate(store)
    with pytest.raises(swarm.SwarmError, match="epochs cannot be counted"):
        swarm.configure(store, {"train.epochs": 2})
    with pytest.raises(swarm.SwarmError, match="a boost has none"):
        boost(Replica(run_at(store)), seconds=1, device="cpu")

    (tmp_path / "a.csv").write_text(
        "left,right\n" + "".join(f"{line},{line}\n" for line in sentences(500).splitlines())
    )
    options = ["--data", tmp_path / "a.csv", "--set=data.text_column=right", "--workers=1", "--rounds=1", "--no-ui"]
    assert "Only updates leave this machine" in cli.run("join", store, *options)
    swarm.stop(store)
    assert swarm.join(store).steps > 0  # a run that is over needs no text


@pytest.mark.parametrize(
    ("command", "options", "without", "message"),
    [
        (swarm.init, {"data": "a.txt"}, "data.tokenizer", "needs a given tokenizer"),
        (swarm.train, {}, None, "Name this machine's with --data"),
        (swarm.init, {"epochs": 2}, None, "Give --data, or else --tokens"),
    ],
)
def test_a_local_run_that_cannot_work_is_not_created(tmp_path, local, command, options, without, message):
    with pytest.raises(swarm.SwarmError, match=message):
        command(tmp_path / "run", settings={key: local[key] for key in local if key != without}, **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "a.txt", "settings": {"train.lr": 1}}, "cannot set train.lr"),
        ({"settings": {"data.encoding": "gbk"}}, "Name that with --data"),
        ({"data": "a.txt", "settings": {"data.encoding": "runes"}}, "should be a text encoding"),
        ({"data": "missing.txt"}, "no file or folder 'missing.txt'"),
    ],
)
def test_join_refuses_what_it_cannot_read(tmp_path, local, options, message):
    swarm.init(tmp_path / "run", settings=local)
    with pytest.raises(swarm.SwarmError, match=message):
        swarm.join(tmp_path / "run", **options)


def test_an_ordinary_run_cannot_be_taken_for_a_local_one(trained, text_file):
    with pytest.raises(swarm.SwarmError, match=r"data\.local is unset, not True"):
        swarm.train(trained, data=text_file, settings={"data.local": True})


@pytest.mark.parametrize("is_local", [False, True])
def test_validation_is_the_held_out_text_and_nothing_is_split_off(tmp_path, local, is_local):
    store, text, public = tmp_path / "run", save_text(tmp_path / f"{NAMES[0]}.txt"), tmp_path / f"{NAMES[1]}.txt"
    public.write_text(sentences(100, seed=9))
    settings = local | {"data.local": is_local, "data.validation": public}
    status = swarm.train(store, data=text, epochs=1, settings=settings, workers=1)
    codec = TextCodec(run_at(store).tokenizer)
    assert codec.decode(held_out_rows(run_at(store))[:-1].tolist()) == public.read_text()
    assert status.budget == len(codec.encode_literally([text.read_text()])[0]) + 1
    scored = swarm.evaluate(store)
    assert (status.val_loss, status.val_bits_per_byte) == pytest.approx((scored.loss, scored.bits_per_byte), rel=0.02)
    assert status.val_loss < status.rounds[0].val_loss
    assert bool(files_with_the_secret(store, store)) != is_local
    assert (NAMES[1] in (store / "run.json").read_text()) != is_local

    shard = store / "data" / run_at(store).info.held_out.filename
    whole = shard.read_bytes()
    shard.write_bytes(b"")
    swarm.init(store, data=text, epochs=1, settings=settings)
    assert shard.read_bytes() == whole
    assert bool(files_with_the_secret(store, store)) != is_local


def test_chats_as_validation_make_a_chat_run(tmp_path, local):
    store, settings = tmp_path / "run", local | {"train.seq_len": 128}
    swarm.init(store, tokens="100K", settings=settings | {"data.validation": save_chats(tmp_path / "public.jsonl")})
    status = swarm.join(store, data=save_chats(tmp_path / "mine.jsonl", seed=1), workers=1)
    assert status.val_loss < status.rounds[0].val_loss / 2
    assert run_at(store).is_chat
    assert "chat_template" in json.loads((store / "tokenizer_config.json").read_text())


def test_validation_must_be_apart_from_the_training_text_and_not_empty(tmp_path, local):
    (tmp_path / "texts").mkdir()
    text = save_text(tmp_path / "texts/a.txt")
    (tmp_path / "empty.txt").write_text("")
    for validation, message in (
        (text, "in data.validation and in the training text"),
        (tmp_path / "empty.txt", "no text"),
    ):
        with pytest.raises(swarm.SwarmError, match=message):
            swarm.init(tmp_path / "run", data=text.parent, settings=local | {"data.validation": validation})
    assert not (tmp_path / "run").exists()


def test_a_long_validation_text_is_thinned_evenly(tmp_path, local, monkeypatch):
    monkeypatch.setattr("swarm.corpus.validation.HELD_OUT_TOKENS", 8192)
    (tmp_path / "long.txt").write_text("".join(letter * 20_000 for letter in "1234"))
    swarm.init(tmp_path / "run", settings=local | {"data.validation": tmp_path / "long.txt"})
    run = run_at(tmp_path / "run")
    kept = TextCodec(run.tokenizer).decode(held_out_rows(run).tolist())
    assert all(1024 <= kept.count(letter) <= 2560 for letter in "1234")
