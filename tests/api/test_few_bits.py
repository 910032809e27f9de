"""Runs on a quantized base and ternary runs, from their recipes to their exports."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGUFReader, dequantize
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

import swarm
from swarm.engines.placement import Resources, place_workers
from swarm.model.architecture import Architecture, Lora
from swarm.model.layout import Shape
from swarm.recipe import build_recipe
from swarm.run import base
from swarm.run.opening import run_at
from swarm.system import machine
from tests.api.test_fine_tuning import LORA, answer, assert_agrees, disturb
from tests.commands import MICRO
from tests.pretrained import TEMPLATE, question, save_chats, save_llama

TERNARY = MICRO | {"model.ternary": True}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"), dtype="bfloat16", chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return save_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl")


def test_lora_on_four_bits_learns_and_exports_the_model_that_it_trained(llama, chats, tmp_path):
    store, settings = tmp_path / "run", LORA | {"model.lora_rank": 16, "model.base_bits": "4", "train.lr": 0.005}
    status = swarm.train(store, model=llama, data=chats, epochs=8, settings=settings, workers=1)
    assert status.val_loss < status.rounds[0].val_loss / 10
    assert swarm.generate(store, question("snow"), temperature=0) == " It is white."
    out = swarm.export(store, tmp_path / "out")
    assert_agrees(AutoModelForCausalLM.from_pretrained(out), store)
    assert "base rounded to 4 bits" in ModelCard.load(out / "README.md").text
    # The adapter also suits the base as it was published.
    assert answer(AutoPeftModelForCausalLM.from_pretrained(store), store, "snow") == " It is white.<|end|>"


def test_another_machine_rounds_the_base_itself_and_mends_its_copy(llama, chats, tmp_path, monkeypatch):
    swarm.init(tmp_path / "run", model=llama, data=chats, settings=LORA | {"model.base_bits": 8})
    whole = base.frozen_base(run := run_at(tmp_path / "run")).read_bytes()
    monkeypatch.setenv("SWARM_HOME", str(tmp_path / "another machine"))
    cached = base.frozen_base(run)
    for damaged in (whole, whole[:-40], b"", whole[:99] + bytes([whole[99] ^ 1]) + whole[100:]):
        cached.write_bytes(damaged)
        assert base.frozen_base(run).read_bytes() == whole
    assert [path.suffix for path in cached.parent.iterdir() if path.suffix != ".lock"] == [".q8"]


@pytest.mark.parametrize("bits", [None, 4])
def test_creating_and_exporting_hold_a_few_tensors_and_never_the_model(tmp_path, text_file, monkeypatch, bits):
    monkeypatch.setattr(base, "PART_VALUES", 2**18)
    monkeypatch.setattr(base, "_PIECE_VALUES", 2**16)
    model = save_llama(tmp_path / "model", hidden_size=256, intermediate_size=512, num_hidden_layers=12)
    size, settings = (model / "model.safetensors").stat().st_size, {"model.lora_rank": 1, "model.base_bits": bits}
    actions = [
        lambda: swarm.init(tmp_path / "run", model=model, data=text_file, settings=settings | {"train.seq_len": 16}),
        lambda: swarm.export(tmp_path / "run", tmp_path / "hf"),
        lambda: swarm.export(tmp_path / "run", tmp_path / "gguf", format="gguf"),
    ]
    monkeypatch.setattr("swarm.run.setup.upload._UPLOAD_BYTES", 1)
    monkeypatch.setattr("swarm.model.pretrained._LARGEST_JSON", 2**16)
    for action in actions:
        tracemalloc.start()
        action()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < size / 2


@pytest.mark.parametrize(("bits", "seq_len", "recomputes"), [(4, 1024, True), (4, 128, False), (None, 1024, False)])
def test_activations_are_not_kept_where_they_would_undo_a_quantized_base(monkeypatch, bits, seq_len, recomputes):
    monkeypatch.setattr(machine, "available_memory", lambda: 10**11)
    model = Architecture.llama(Shape(128_256, 2048, 8192, 16, 32, 8, 64))
    recipe = build_recipe(model="a/b", settings={"model.lora_rank": 16, "train.seq_len": seq_len})
    resources = Resources(workers=1, device="cpu")
    assert place_workers(replace(model, lora=Lora(16, 32, None, bits)), recipe, resources).recomputes == recomputes


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("a/b", {"model.base_bits": 4}, "model.base_bits needs model.lora_rank"),
        ("a/b", {"model.base_bits": 3, "model.lora_rank": 4}, "model.base_bits is 3, but should be 4 or 8"),
        ("a/b", {"model.base_bits": True, "model.lora_rank": 4}, "should be 4 or 8"),
        ("a/b", {"model.ternary": True}, "model.ternary trains from scratch"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(model, settings, message):
    with pytest.raises(swarm.SwarmError, match=message):
        build_recipe(model=model, settings=settings)


@pytest.mark.parametrize("off", [0, "32", " None "])
def test_keys_that_are_off_are_not_stored_so_that_older_nodes_can_join(off):
    recipe = build_recipe(settings={"model.base_bits": off, "model.ternary": "false"})
    assert recipe.model_dump_json(exclude_none=True) == build_recipe().model_dump_json(exclude_none=True)


def test_two_workers_train_a_ternary_model_that_transformers_loads(tmp_path, text_file):
    settings = TERNARY | {"merge.momentum": 0}  # it has two rounds
    status = swarm.train(tmp_path / "run", data=text_file, tokens="60K", settings=settings, workers=2)
    assert status.val_loss < status.rounds[0].val_loss / 3
    for folder in (tmp_path / "run", swarm.export(tmp_path / "run", tmp_path / "out")):
        assert_agrees(AutoModelForCausalLM.from_pretrained(folder), tmp_path / "run")
        rows = load_file(folder / "model.safetensors")["model.layers.1.mlp.down_proj.weight"]
        assert np.unique(rows / np.abs(rows).max(1, keepdims=True)).tolist() == [-1, 0, 1]
    swarm.init(tmp_path / "tuned", model=tmp_path / "run", data=text_file)
    assert_agrees(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), tmp_path / "tuned")


def test_a_ternary_gguf_is_exact_and_in_two_bits_where_rows_allow(tmp_path, text_file, caplog):
    swarm.init(tmp_path / "run", data=text_file, settings=TERNARY | {"model.intermediate_size": 256})
    plain = load_file(swarm.export(disturb(tmp_path / "run"), tmp_path / "out") / "model.safetensors")
    stored = {t.name: t for t in GGUFReader(swarm.export(tmp_path / "run", tmp_path / "out", format="gguf")).tensors}
    for name, kind in (("down", "TQ2_0"), ("up", "F16")):
        tensor = stored[f"blk.0.ffn_{name}.weight"]
        assert tensor.tensor_type.name == kind
        assert np.array_equal(
            dequantize(tensor.data, tensor.tensor_type), plain[f"model.layers.0.mlp.{name}_proj.weight"]
        )
    assert "multiples of 256" in caplog.text
