"""Fine-tuned and Chinese models, against Transformers on their exports."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import swarm
from tests.pretrained import COLOURS, colour_chat, save_chats, save_llama
from tests.web.serve.calling import HELLO, QUIET, served

pytestmark = QUIET

CHATS = [
    colour_chat("sky")[:1],
    [*colour_chat("coal"), colour_chat("snow")[0]],
    [{"role": "system", "content": "Zoë"}, *HELLO],
]


@pytest.mark.parametrize("name", ["chat_store", "lora_store"])
def test_a_chat_is_what_transformers_writes_from_the_export(request, name, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    store = request.getfixturevalue(name)
    folder = swarm.export(store, tmp_path / "export")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    spare_rows = list(range(len(tokenizer), model.config.vocab_size))  # we never write what has no spelling
    with served(store) as client, ThreadPoolExecutor() as callers:

        def ask(messages, **options):
            return client.chat.completions.create(
                model="run", messages=messages, temperature=0, max_tokens=8, **options
            )

        replies = list(callers.map(ask, CHATS))
        assert any(reply.choices[0].message.content for reply in replies)
        for messages, reply in zip(CHATS, replies, strict=True):
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            read = prompt["input_ids"].shape[1]
            written = model.generate(**prompt, do_sample=False, max_new_tokens=8, suppress_tokens=spare_rows)[
                0, read:
            ].tolist()
            has_ended = written[-1] in tokenizer.all_special_ids or tokenizer.decode(written[-1]) == "<|end|>"
            expected = tokenizer.decode(written[: -1 if has_ended else None]).replace("\ufffd", "")
            assert reply.choices[0].message.content == expected
            assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (read, len(written) - has_ended)
            assert reply.choices[0].finish_reason == ("stop" if has_ended else "length")
            assert "".join(chunk.choices[0].delta.content or "" for chunk in ask(messages, stream=True)) == expected


def test_a_tuned_model_answers_and_stops_at_the_end_of_its_turn(chat_store):
    with served(chat_store) as client:
        for thing, colour in COLOURS.items():
            reply = client.chat.completions.create(model="run", messages=colour_chat(thing)[:1], temperature=0)
            assert (reply.choices[0].message.content.strip(), reply.choices[0].finish_reason) == (
                f"It is {colour}.",
                "stop",
            )


def test_the_context_and_the_refusals_are_the_pretrained_models_own(tmp_path, monkeypatch):
    template = (
        "{% for m in messages %}{{ raise_exception('No system role') if m.role == 'system' }}"
        "{{ m.role + m.content + '<|end|>' }}{% endfor %}{{ 'assistant' if add_generation_prompt }}"
    )
    model = save_llama(tmp_path / "llama", chat_template=template, max_position_embeddings=300)
    swarm.init(tmp_path / "run", model=str(model), data=save_chats(tmp_path / "chats.jsonl"))
    shutil.rmtree(model)
    monkeypatch.setattr("swarm.inference.decoding.sample", lambda *_: 50)  # it never ends its turn
    with served(tmp_path / "run") as client:
        assert client.models.retrieve("run").context_length == 300
        assert client.chat.completions.create(model="run", messages=HELLO).usage.completion_tokens == 300
        with pytest.raises(openai.BadRequestError, match="No system role") as caught:
            client.chat.completions.create(model="run", messages=CHATS[2])
        assert caught.value.param == "messages"


def test_chinese_streams_in_whole_characters(chinese_store):
    with served(chinese_store) as client:
        request = {"model": "run", "prompt": "山", "temperature": 0, "max_tokens": 40}
        *chunks, _ = client.completions.create(**request, stream=True)
    pieces = [chunk.choices[0].text for chunk in chunks]
    assert 5 < len(pieces) < 40  # characters span tokens
    assert all(re.fullmatch(r"[\u4e00-\u9fff。\n]+", piece) for piece in pieces)
    assert "".join(pieces) == swarm.generate(chinese_store, "山", temperature=0, max_tokens=40)
