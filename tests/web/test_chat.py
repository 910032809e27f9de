"""The dashboard of a run that was trained on chats, and of other fine-tunes."""

import io
import json
import re
import zipfile

import pytest

import swarm
from swarm.inference.generation import Generator
from swarm.web.dashboard import limits
from tests.commands import wait_for
from tests.pretrained import COLOURS
from tests.web.pages import MARKUP, Refused, call, get, panels, still

KEY = "a-key-for-the-owner"


def chat(url, message, history="", system="", key="", tokens=20, **headers):
    """The history, the conversation as shown, and the line below it."""
    return call(url, "chat", message, history, system, tokens, 0, 1, 0, key, **headers)[1:]


@pytest.fixture
def read(monkeypatch):
    """The messages that the model is given. It answers with markup."""
    chats = []

    def answer(_generator, _weights, messages, _sampling):
        chats.append([(message.role, message.content) for message in messages])
        yield MARKUP

    monkeypatch.setattr(Generator, "chat", answer)
    return chats


def test_it_answers_as_it_was_taught_and_ends_its_turn(dashboard, chat_store):
    url = dashboard(still(chat_store))
    for thing, colour in COLOURS.items():
        history, shown, about = chat(url, f"What colour is {thing}?")
        assert [answer.strip() for _, answer in json.loads(history)] == [f"It is {colour}."]
        assert f">It is {colour}.<" in shown and "cut short" not in about
    assert "cut short by the length" in chat(url, "What colour is sky?", tokens=2)[2]
    assert "What can you help me with?" in wait_for(
        lambda: 'id="sample"' in (sample := panels(url, "progress")["sample"]) and sample
    )


def test_the_model_reads_the_history_and_both_sides_stay_text(dashboard, chat_store, read):
    url = dashboard(still(chat_store))
    history, shown, _ = chat(url, "<b>", json.dumps([["a", "b"]]), system=" Hi ")
    assert read == [[("system", "Hi"), ("user", "a"), ("assistant", "b"), ("user", "<b>")]]
    assert json.loads(history) == [["a", "b"], ["<b>", MARKUP]]
    assert "&lt;b&gt;" in shown and "&lt;img" in shown and "<img" not in shown


def test_old_exchanges_make_room_and_the_page_says_so(dashboard, chat_store, read):
    live = still(chat_store)
    exchanges = [[str(number), "ok"] for number in range(30)]
    history, _, about = chat(dashboard(live), "now", json.dumps(exchanges), system="Hi")
    (messages,) = read
    assert messages[0] == ("system", "Hi") and messages[-3:] == [("user", "29"), ("assistant", "ok"), ("user", "now")]
    assert f"first {62 - len(messages)} messages" in about and len(messages) < 62
    assert len(json.loads(history)) == 31


def test_a_message_that_the_model_cannot_read_is_handed_back(dashboard, chat_store, read):
    url, history = dashboard(still(chat_store)), '[["a","b"]]'
    box, kept, _, about = call(url, "chat", "长" * 100, history, "", 20, 0, 1, 0, "", accept_language="zh")
    assert (box, kept, read) == ("长" * 100, history, [])
    assert "64 个词元的上下文" in about


def test_the_history_never_outgrows_a_request(dashboard, chat_store, read):
    url = dashboard(still(chat_store))
    history = json.dumps([[str(number), '"' * 50] for number in range(185)], separators=(",", ":"))
    for _ in range(2):
        history = chat(url, "hi", history)[0]
        assert limits.LONGEST_HISTORY - 200 < len(history.encode()) <= limits.LONGEST_HISTORY
    assert [message for message, _ in json.loads(history)[-3:]] == ["184", "hi", "hi"]


def test_a_long_chat_counts_every_message_that_is_left_out(dashboard, chat_store, read, monkeypatch):
    monkeypatch.setattr("swarm.web.dashboard.conversation.LONGEST_HISTORY", 300)
    url, history = dashboard(still(chat_store)), ""
    for turn in range(1, 9):
        history, shown, about = chat(url, str(turn), history)
        not_shown, not_read = 2 * turn - shown.count('class="turn '), 2 * turn - 1 - len(read[-1])
        assert re.findall(r"first (\d+) messages", shown) == [str(not_shown)] * bool(not_shown)
        assert re.findall(r"first (\d+) messages", about) == [str(not_read)] * bool(not_read)
    assert not_shown >= 6
    assert f"最早的 {not_shown + 2} 条消息已不再保留" in chat(url, "9", history, accept_language="zh")[1]


def test_chats_and_texts_share_a_visitors_limits(dashboard, chat_store, monkeypatch):
    url = dashboard(still(chat_store), SWARM_ADMIN_KEY=KEY)
    long = "x" * (limits.LONGEST_PROMPT + 1)
    for given, cause in [([long], "characters"), (["x", "", long], "characters"), ([" "], "Type"), (["x", "["], "new")]:
        with pytest.raises(Refused, match=cause):
            chat(url, *given)
    monkeypatch.setattr(limits, "VISITOR_SECONDS", 0.0)
    call(url, "generate", "The", 5, 1, 1, 0, "")
    for _ in range(limits.TEXTS_EACH - 1):
        assert "time limit" in chat(url, "What colour is sky?")[2]
    with pytest.raises(Refused, match="in a minute"):
        chat(url, "What colour is sky?")
    assert "It is blue." in chat(url, "What colour is sky?", key=KEY)[1]


def test_a_lora_runs_download_is_an_adapter_that_peft_loads(dashboard, lora_store, tmp_path):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    url = dashboard(still(lora_store))
    header, report = panels(url, "other")["header"], call(url, "download", "")[0]
    assert "gpt2 ·" in header and "LoRA trains" in header and "PeftModel" in report
    zipfile.ZipFile(io.BytesIO(get(url, re.search('href="([^"]+)"', report)[1]).content)).extractall(tmp_path)
    load, tokens = AutoModelForCausalLM.from_pretrained, torch.arange(5, 25)[None]
    base, merged = load(lora_store.parent / "gpt2"), load(swarm.export(lora_store, tmp_path / "merged"))
    with torch.no_grad():
        assert not torch.allclose(base(tokens).logits, merged(tokens).logits, atol=0.1)
        adapted = PeftModel.from_pretrained(base, tmp_path / "adapter-round-1")
        assert torch.allclose(adapted(tokens).logits, merged(tokens).logits, atol=1e-3)
    answer = swarm.generate(lora_store, "Hi", max_tokens=5, temperature=0)
    assert json.loads(chat(url, "Hi", tokens=5)[0]) == [["Hi", answer]]


def test_a_chinese_run_writes_whole_characters_and_is_not_prompted_in_english(dashboard, chinese_store):
    url = dashboard(still(chinese_store))
    sample = wait_for(lambda: 'id="sample"' in (sample := panels(url, "progress")["sample"]) and sample)
    assert "<b></b>" in sample
    texts = [call(url, "generate", "山", tokens, 0, 1, 0, "")[0] for tokens in range(1, 7)]
    assert len(set(texts)) < len(texts)  # some end inside a character
    assert all(re.fullmatch(r"[\u4e00-\u9fff。\n]+", text) for text in texts) and len(texts[-1]) > 1
