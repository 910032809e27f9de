"""Fine-tuning as users do it, against Transformers and PEFT."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from gguf import GGUFReader
from huggingface_hub import HfApi, ModelCard
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import swarm
from swarm.inference.generation import Generator
from swarm.inference.sampling import Sampling
from swarm.run import base
from swarm.run.opening import run_at
from swarm.run.replica import Replica
from swarm.run.scoring import predictor_for
from swarm.run.setup import creating
from swarm.run.snapshots import save_snapshot
from tests import toy
from tests.commands import MICRO
from tests.pretrained import COLOURS, TEMPLATE, colour_chat, question, save_chats, save_gpt2, save_llama

LORA = {"model.lora_rank": 4, "train.batch_tokens": 128}
TOKENS = np.arange(5, 25, dtype=np.int32)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"), dtype="bfloat16", shard_size="20KB", chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return save_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, llama, chats):
    """A finished LoRA run, made where torch cannot be imported."""
    folder = tmp_path_factory.mktemp("tuned")
    (folder / "sitecustomize.py").write_text("import sys\nsys.modules.update(torch=None, transformers=None, peft=None)")
    options = ["--recipe=chat-lora", f"--model={llama}", f"--data={chats}", "--epochs=8", "--workers=1", "--no-ui"]
    settings = ["--set=train.batch_tokens=128", "--set=train.lr=0.005"]
    command = [sys.executable, "-m", "swarm", "train", folder / "run", *options, *settings]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(folder)}, check=True, timeout=240)
    return folder / "run"


def disturb(store):
    """In place of training."""
    replica = Replica(run_at(store))
    toy.send(replica, delta=np.random.default_rng(0).normal(0, 0.1, replica.run.layout.size).astype(np.float32))
    toy.merge(replica, score=lambda _: 1.0)
    save_snapshot(replica)
    return store


def assert_agrees(model, store):
    replica = Replica(run_at(store))
    predictor = predictor_for(replica.run, 32)
    predictor.set_weights(replica.head.weights)
    theirs = model(torch.tensor(TOKENS[None]).long()).logits[0, -1].detach().numpy()
    np.testing.assert_allclose(predictor.next_logits(TOKENS, 0), theirs, atol=1e-4 * np.abs(theirs).max())


def answer(model, folder, thing):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(colour_chat(thing)[:1], add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt.input_ids.shape[1] :]
    return tokenizer.decode(written)


def test_lora_learns_the_answers_and_stores_only_adapters(tuned, cli):
    status = swarm.status(tuned)
    assert status.finished
    assert status.val_loss < status.rounds[0].val_loss / 10
    assert (status.chats, status.parameters, status.trainable_parameters) == (300, 28_320, 14_848)
    sizes = [path.stat().st_size for path in tuned.glob("snapshots/*/state.safetensors")]
    assert max(sizes) < 8 * status.trainable_parameters + 1000
    assert not (tuned / "model.safetensors").exists()
    assert cli.stdout("generate", tuned, question("snow"), "--temperature=0").strip() == "It is white."
    rendered = f"<s>user: {question('snow')}<|end|>assistant:"
    assert swarm.generate(tuned, rendered, temperature=0, chat=False).startswith(" It is white.<|end|>")


def test_training_on_chats_ends_with_an_answer_as_its_sample(tuned, cli, tmp_path):
    store = shutil.copytree(tuned, tmp_path / "run")
    output = cli.stdout("train", store, "--epochs=9999", "--rounds=1", "--workers=1", "--no-ui")
    assert "A sample:\nWhat can you help me with?\n" in output


def test_peft_loads_the_store_and_chats_as_we_do(tuned):
    model = AutoPeftModelForCausalLM.from_pretrained(tuned)
    assert_agrees(model, tuned)
    for thing in COLOURS:
        ours = swarm.generate(tuned, question(thing), temperature=0)
        assert answer(model, tuned, thing) == f"{ours}<|end|>"
    assert ModelCard.load(tuned / "README.md").data.library_name == "peft"


def test_eval_scores_the_answers_alone(tuned, tmp_path):
    (tmp_path / "one.json").write_text(json.dumps([{"instruction": "What colour is coal?", "output": "It is green."}]))
    tokenizer = AutoTokenizer.from_pretrained(tuned)
    prompt, reply = tokenizer(["<s>user: What colour is coal?<|end|>assistant:", " It is green.<|end|>"]).input_ids
    labels = torch.tensor([[-100] * len(prompt) + reply])
    theirs = AutoPeftModelForCausalLM.from_pretrained(tuned)(torch.tensor([prompt + reply]), labels=labels).loss
    result = swarm.evaluate(tuned, tmp_path / "one.json")
    assert (result.tokens, result.loss) == (len(reply), pytest.approx(theirs.item(), rel=1e-3))


def test_eval_reads_a_table_as_it_reads_the_same_texts(tuned, tmp_path):
    (tmp_path / "a.csv").write_text("id;left;right\n1;The cat sees.;x\n2;A dog paints.;y\n")
    (tmp_path / "a.jsonl").write_text('{"text": "The cat sees."}\n{"text": "A dog paints."}\n')
    from_table = swarm.evaluate(tuned, tmp_path / "a.csv", settings={"data.text_column": "left"})
    assert from_table == swarm.evaluate(tuned, tmp_path / "a.jsonl") != swarm.evaluate(tuned)


def test_an_export_is_merged_weights_or_an_adapter_and_each_replaces_the_other(tuned, tmp_path):
    out = tmp_path / "out"
    for form in ("hf", "peft", "hf"):
        swarm.export(tuned, out, format=form)
        model = (AutoModelForCausalLM if form == "hf" else AutoPeftModelForCausalLM).from_pretrained(out)
        assert_agrees(model, tuned)
        assert answer(model, out, "sky") == " It is blue.<|end|>"
        assert (out / "adapter_config.json").exists() == (out / "base").exists() == (form == "peft")
    reader = GGUFReader(swarm.export(tuned, out, format="gguf"))
    merged = load_file(out / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    np.testing.assert_array_equal(next(t.data for t in reader.tensors if t.name == "blk.1.ffn_up.weight"), merged)
    keys = "tokenizer.chat_template", "tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id"
    assert [reader.fields[key].contents() for key in keys] == [TEMPLATE, 2, 1]


def test_a_base_from_a_folder_lives_in_the_store(llama, chats, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "PART_VALUES", 10_000)
    folder = shutil.copytree(llama, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    swarm.init("run", model="model", data=chats, settings=LORA)
    shutil.rmtree(folder)
    parts = list(tmp_path.glob("run/base/*.safetensors"))
    assert len(parts) == 3
    assert sum(path.stat().st_size for path in parts) < 2.2 * 28_320  # still 16 bits
    assert_agrees(AutoModelForCausalLM.from_pretrained(tmp_path / "run/base"), "run")
    assert swarm.init("run", model="model/", settings=LORA | {"model.lora_alpha": 8}).round == 0

    monkeypatch.setenv("SWARM_HOME", str(tmp_path / "another machine"))
    cached = base.frozen_base(run_at("run"))
    whole = cached.read_bytes()
    cached.write_bytes(whole[:-4])
    assert base.frozen_base(run_at("run")).read_bytes() == whole
    cached.unlink()
    content = parts[0].read_bytes()
    parts[0].write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(swarm.SwarmError, match=r"base/.* is refused: its checksum is wrong"):
        base.frozen_base(run_at("run"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "tiny"}, "llama.*, not 'tiny'"),
        ({"model": "someone/else"}, "llama.*, not 'someone/else'"),
        ({"settings": {"model.lora_rank": 8}}, "model.lora_rank is 16, not 8"),
        ({"settings": {"model.lora_rank": 0}}, "model.lora_rank is 16, not unset"),
    ],
)
def test_resuming_with_another_model_is_refused(tuned, options, message):
    with pytest.raises(swarm.SwarmError, match=message):
        swarm.init(tuned, **options)


@pytest.mark.parametrize("settings", [{}, LORA], ids=["whole", "lora"])
def test_a_lora_run_can_be_the_model_of_another(tuned, chats, tmp_path, settings):
    swarm.init(tmp_path / "next", model=tuned, data=chats, settings=settings)
    assert_agrees(AutoPeftModelForCausalLM.from_pretrained(tuned), tmp_path / "next")
    assert swarm.generate(tmp_path / "next", question("grass"), temperature=0) == " It is green."


def test_a_run_from_scratch_goes_on_to_chats_with_the_default_template(trained, chats, tmp_path):
    status = swarm.init(tmp_path / "next", model=trained, data=chats, settings={"train.seq_len": 64})
    assert_agrees(AutoModelForCausalLM.from_pretrained(trained), tmp_path / "next")
    assert (status.chats, status.truncated_chats) == (300, 0)
    tokenizer, model = (kind.from_pretrained(tmp_path / "next") for kind in (AutoTokenizer, AutoModelForCausalLM))
    assert tokenizer.apply_chat_template(colour_chat("sky"), tokenize=False).endswith("It is blue.<|endoftext|>")
    assert tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == ["<|endoftext|>"]
    assert model.config.max_position_embeddings == 64
    with pytest.raises(swarm.SwarmError, match="no adapter to export"):
        swarm.export(tmp_path / "next", tmp_path / "out", format="peft")


def test_chats_from_scratch_come_out_with_their_template_and_stop_tokens(chats, tmp_path):
    swarm.init(tmp_path, data=chats, settings=MICRO | {"train.seq_len": 64})
    tokenizer, model = AutoTokenizer.from_pretrained(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert tokenizer.apply_chat_template(colour_chat("sky"), tokenize=False).endswith("It is blue.<|im_end|>\n")
    assert tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == ["<|endoftext|>", "<|im_end|>"]


def test_chats_that_are_too_long_are_counted_and_told(llama, chats, tmp_path, caplog):
    long = {"messages": [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": "It is blue. " * 40}]}
    (tmp_path / "long.jsonl").write_text(f"{json.dumps(long)}\n" * 7)
    status = swarm.init(tmp_path / "run", model=llama, data=[chats, tmp_path / "long.jsonl"])
    assert (status.chats, status.truncated_chats) == (307, 7)
    assert any("7" in record.message and "seq_len" in record.message for record in caplog.records)
    assert status.budget == 3 * sum(shard.tokens for shard in run_at(tmp_path / "run").info.shards)


def test_a_whole_fine_tune_starts_texts_as_its_tokenizer_does(text_file, tmp_path):
    store = tmp_path / "run"
    swarm.init(store, model=save_llama(tmp_path / "llama", starts_texts=True), data=text_file)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(disturb(store)), AutoTokenizer.from_pretrained(store)
    prompt, replica = tokenizer("The cat", return_tensors="pt"), Replica(run_at(store))
    writer, theirs = Generator(replica.run), model.generate(**prompt, max_new_tokens=9, do_sample=False)[0].tolist()
    ours = writer.codec.encode("The cat")
    assert [*ours, *writer.tokens(replica.head.weights, ours, Sampling(9, temperature=0))] == theirs
    assert theirs[0] == tokenizer.bos_token_id
    fields = GGUFReader(swarm.export(store, tmp_path, format="gguf")).fields
    assert [fields[f"tokenizer.ggml.{key}"].contents() for key in ("add_bos_token", "bos_token_id")] == [True, 0]


def test_the_loser_of_two_creators_takes_its_base_away(llama, chats, tmp_path, monkeypatch):
    store, other = tmp_path / "run", save_llama(tmp_path / "other", hidden_size=16)

    def create_after_a_rival(*arguments):
        monkeypatch.undo()
        swarm.init(store, model=llama, data=chats, settings=LORA)
        return creating.create_run(*arguments)

    monkeypatch.setattr(creating, "create_run", create_after_a_rival)
    with pytest.raises(swarm.SwarmError, match="has another recipe"):
        swarm.init(store, model=other, data=chats, settings=LORA)
    assert len(list(store.glob("base/*.safetensors"))) == 1
    assert_agrees(AutoModelForCausalLM.from_pretrained(store / "base"), store)


def test_a_given_tokenizer_sets_the_vocabulary_of_a_preset(llama, text_file, tmp_path):
    swarm.init(tmp_path / "run", data=text_file, settings={"data.tokenizer": llama, "model.num_hidden_layers": 1})
    config, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "run").config,
        AutoTokenizer.from_pretrained(llama),
    )
    assert (config.vocab_size, config.bos_token_id, config.eos_token_id) == (len(tokenizer), 0, 2)


@pytest.mark.parametrize("settings", [{}, LORA], ids=["whole", "lora"])
def test_gpt2_comes_out_as_transformers_and_peft_load_it(text_file, tmp_path, settings, caplog):
    gpt2, store = save_gpt2(tmp_path / "gpt2"), tmp_path / "run"
    with caplog.at_level("INFO"):
        swarm.init(store, model=gpt2, data=text_file, settings=settings)
    assert "'gpt2' model, not a Llama" in caplog.text
    assert_agrees(AutoModelForCausalLM.from_pretrained(gpt2), store)
    disturb(store)
    model = AutoModelForCausalLM.from_pretrained(gpt2 if settings else store)
    assert_agrees(PeftModel.from_pretrained(model, store) if settings else model, store)
    assert_agrees(AutoModelForCausalLM.from_pretrained(swarm.export(store, tmp_path / "out")), store)
    with pytest.raises(swarm.SwarmError, match=r"it is a 'gpt2' model.*convert_hf_to_gguf"):
        swarm.export(store, tmp_path / "out", format="gguf")
    with pytest.raises(swarm.SwarmError, match="takes 64 at most"):
        swarm.init(tmp_path / "long", model=gpt2, settings={"train.seq_len": 128})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config | {"attn_implementation": "someone/kernel"}, "names code or files to load"),
        (lambda config: config | {"num_hidden_layers": 10**9}, "does not match its config"),
    ],
)
def test_a_stored_config_is_checked(tuned, tmp_path, change, message):
    info = json.loads((tuned / "run.json").read_text())
    architecture = info["base"]["architecture"]
    architecture["config_json"] = json.dumps(change(json.loads(architecture["config_json"])))
    (tmp_path / "run.json").write_text(json.dumps(info))
    with pytest.raises(swarm.SwarmError, match=message):
        swarm.status(tmp_path)


def upload(folder, repo):
    api = HfApi()
    api.create_repo(repo, exist_ok=True)
    return api.upload_folder(repo_id=repo, folder_path=folder).oid


def test_a_base_on_the_hub_is_pinned_by_commit(hub, llama, chats, tmp_path, monkeypatch):
    from huggingface_hub import constants

    commit, store = upload(llama, "me/llama"), tmp_path / "run"
    swarm.init(store, model="https://huggingface.co/me/llama/tree/main", data=chats, settings=LORA)
    disturb(store)
    assert not (store / "base").exists()
    adapter = json.loads((store / "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("me/llama", commit)
    assert ModelCard.load(store / "README.md").data.base_model == "me/llama"

    assert upload(save_llama(tmp_path / "newer", hidden_size=16), "me/llama") != commit
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty cache"))
    base.frozen_base(run_at(store)).unlink()
    assert_agrees(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama, dtype="float32"), store), store)
    assert swarm.init(store, model="me/llama").round == 1
    monkeypatch.chdir(tmp_path)
    (tmp_path / "me/llama").mkdir(parents=True)  # not what a revision names
    assert swarm.init(tmp_path / "old", model=f"me/llama@{commit}", data=chats).parameters == 28_320


def test_a_store_on_the_hub_is_copied_because_its_commits_do_not_last(hub, llama, chats, tmp_path):
    swarm.init(hub.address, model=llama, data=chats, settings=LORA)
    disturb(hub.address)
    swarm.init(tmp_path / "next", model="me/run", data=chats, settings=LORA)
    assert run_at(tmp_path / "next").info.base.repo is None
    assert_agrees(AutoModelForCausalLM.from_pretrained(tmp_path / "next/base"), hub.address)


def test_a_model_that_cannot_be_had_is_named_and_nothing_is_created(hub, llama, tmp_path, monkeypatch):
    from tests.hub.messages import Refusal

    def refused(model, message):
        with pytest.raises(swarm.SwarmError, match=message):
            swarm.init(tmp_path / "run", model=model)
        assert not (tmp_path / "run").exists()

    HfApi().create_repo("me/empty")
    refused("me/nothing", "not a folder here.*The Hub has no me/nothing")
    refused("smal", r"nor a preset \(tiny, small")
    refused("me/empty", "has no config.json")
    refused("me/empty@v9", "no branch, tag or commit 'v9'")
    refused("./nowhere", "There is no folder")
    refused(llama / "config.json", "is a file")
    refused(tmp_path, "has no config.json and no run")
    bare = shutil.copytree(llama, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    refused(bare, "has no tokenizer.*data.tokenizer")
    monkeypatch.setattr(hub, "answer", lambda *_: Refusal(403, "Access is restricted", "GatedRepo").reply)
    refused("me/gated", "is gated. Ask for access")
