"""Baselines, tasks and comparisons."""

import json
import re
import shutil
import signal
import urllib.request

import pytest
import torch
from huggingface_hub import HfApi
from transformers import AutoModelForCausalLM, AutoTokenizer

import swarm
from tests.commands import MICRO, sentences
from tests.pretrained import COLOURS, TEMPLATE, question, save_chats, save_gpt2, save_llama
from tests.web.serve.calling import served


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"), chat_template=TEMPLATE, starts_texts=True)


@pytest.mark.parametrize("where", ["folder", "hub", "torch"])
def test_a_pretrained_model_is_scored_and_continued_as_transformers_does(request, llama, tmp_path, where):
    address = folder = save_gpt2(tmp_path / "gpt2") if where == "torch" else llama
    if where == "hub":
        request.getfixturevalue("hub")
        HfApi().create_repo(address := "me/model")
        HfApi().upload_folder(repo_id=address, folder_path=folder)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    (tmp_path / "a.txt").write_text(text := sentences(3))
    tokens = torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]])
    assert swarm.evaluate(address, tmp_path / "a.txt").loss == pytest.approx(model(tokens, labels=tokens).loss.item())
    written = model.generate(tokens[:, :-1], max_new_tokens=5, do_sample=False)[0, tokens.numel() - 1 :]
    ours = swarm.generate(address, text, max_tokens=5, temperature=0, chat=False)
    assert ours == tokenizer.decode(written).replace("\ufffd", "")
    for _ in range(2):
        exported = AutoModelForCausalLM.from_pretrained(swarm.export(address, tmp_path / "out"))
    assert torch.equal(exported(tokens).logits, model(tokens).logits)


def test_what_a_pretrained_model_lacks_is_named(llama, tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for call, message in [
        (lambda: swarm.evaluate(llama), "--data PATH"),
        (lambda: swarm.export(llama, "out", round=1), "no rounds"),
        (lambda: swarm.generate("runs/frist"), "No run in runs/frist"),
        (lambda: swarm.generate("me/nothing"), "No run in me/nothing, and no model"),
        (lambda: swarm.generate("hf://me/nothing"), "No run in hf://me/nothing"),
        (lambda: swarm.evaluate(llama, tasks="missing.yaml"), "no task file"),
    ]:
        with pytest.raises(swarm.SwarmError, match=message):
            call()


def test_eval_takes_a_round(trained):
    status = swarm.status(trained)
    first, best = swarm.evaluate(trained, round=0), swarm.evaluate(trained, round="best")
    assert (first.round, first.loss) == (0, pytest.approx(status.rounds[0].val_loss, rel=0.01))
    assert best.loss < first.loss and best.round == swarm.compare(trained)[0].best_round


@pytest.mark.parametrize("rank", [0, 16])
def test_a_fine_tune_ends_with_held_out_prompts_before_and_after(llama, tmp_path, cli, rank):
    settings = [f"--set={pair}" for pair in (f"model.lora_rank={rank}", "train.batch_tokens=128", "train.lr=0.005")]
    data = f"--data={save_chats(tmp_path / 'chats.jsonl')}"
    output = cli.stdout(
        "train", tmp_path / "run", f"--model={llama}", data, "--epochs=8", "--workers=1", "--no-ui", *settings
    )
    examples = re.findall(r"\nPrompt: (\d+: What colour is (\w+)\?)\nBefore: (.*?)\nAfter: ([^\n]*)", output, re.DOTALL)
    assert len(examples) == 3
    for prompt, thing, before, after in examples:
        assert after == f"It is {COLOURS[thing]}." != before
        assert before[:5] == swarm.generate(llama, prompt, temperature=0).strip()[:5]
    rounds, card = swarm.status(tmp_path / "run").rounds, (tmp_path / "run/README.md").read_text()
    assert (
        f"| Before fine-tuning | {rounds[0].val_loss:.3f} |" in card
        and f"| After | {rounds[-1].val_loss:.3f} |" in card
    )
    assert "What colour" not in card


@pytest.mark.slow
def test_runs_are_shown_side_by_side_in_a_table_and_on_a_page(trained, tmp_path, cli):
    twin, other = shutil.copytree(trained, tmp_path / "<b>twin"), tmp_path / "other"
    swarm.init(other, data=save_chats(tmp_path / "chats.jsonl"), settings=MICRO)
    losses = [swarm.status(store).val_loss for store in (trained, other)]
    assert [run["val_loss"] for run in cli.json("compare", trained, other)["runs"]] == losses
    assert "do not compare" in cli.run("compare", trained, other) and "do not compare" not in cli.run(
        "compare", trained, twin
    )
    watcher = cli.start("watch", twin, other)
    watcher.until_it_says("Dashboard: ")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        re.search(r"http://\S+", watcher.output)[0]
    ) as reply:
        page = reply.read().decode()
    assert page.count("<path") == 2 and "&lt;b&gt;twin" in page and all(f"{loss:.3f}" in page for loss in losses)
    watcher.send_signal(signal.SIGTERM)
    watcher.finish()


def save_tasks(folder):
    """One task for each kind of request that the harness makes."""
    things = [*COLOURS] * 3
    rows = [
        {
            "q": question(thing, n) + " It is",
            "a": [*COLOURS].index(thing),
            "text": sentences(12, n),
            "to": COLOURS[thing],
        }
        for n, thing in enumerate(things)
    ]
    (folder / "rows.json").write_text(json.dumps(rows))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "rows.json")}}}
    kinds = {
        "multiple_choice": {"doc_to_text": "q", "doc_to_target": "a", "doc_to_choice": [*COLOURS.values()]},
        "loglikelihood": {"doc_to_text": "q", "doc_to_target": " {{to}}"},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text"},
        "generate_until": {
            "doc_to_text": "q",
            "doc_to_target": " {{to}}",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 9, "do_sample": False},
        },
    }
    for kind, fields in kinds.items():
        task = {"task": kind, "output_type": kind, "test_split": "test", **common, **fields}
        (folder / f"{kind}.yaml").write_text(json.dumps(task))
    return [str(folder / f"{kind}.yaml") for kind in kinds]


@pytest.mark.slow
def test_the_harness_gives_the_same_scores_on_our_engine_through_the_server_and_on_transformers(
    tmp_path, cli, monkeypatch
):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    import lm_eval
    from lm_eval.tasks import TaskManager

    tasks, store = save_tasks(tmp_path), tmp_path / "run"
    # It learns two of the colours wrongly, so that no score is at an end of its range.
    taught = COLOURS | {"snow": "blue", "coal": "green"}
    lines = (f"{question(thing, n % 50)} It is {taught[thing]}.\n" for n in range(700) for thing in taught)
    (tmp_path / "text.txt").write_text("".join(lines) + sentences(500))
    settings = MICRO | {"train.seq_len": 256, "train.batch_tokens": 512}
    swarm.train(store, data=tmp_path / "text.txt", tokens="300K", settings=settings, workers=1)
    ours = cli.json("eval", store, "--tasks", ",".join(tasks))["tasks"]
    assert 0 < ours["multiple_choice"]["acc"] < 1 and 0 < ours["generate_until"]["exact_match"] < 1
    folder = str(swarm.export(store, tmp_path / "out"))
    with served(store) as client:
        api = {"model": "run", "base_url": f"{client.base_url}completions", "tokenizer": folder, "max_length": 256}
        for kind, arguments in (("hf", {"pretrained": folder, "device": "cpu"}), ("local-completions", api)):
            manager = TaskManager(include_defaults=False)
            theirs = lm_eval.simple_evaluate(kind, arguments, tasks, batch_size=3, task_manager=manager)["results"]
            for task, metrics in ours.items():
                stable = {name: value for name, value in metrics.items() if "stderr" not in name}
                assert {name: theirs[task][f"{name},none"] for name in stable} == pytest.approx(stable, rel=1e-4), kind
