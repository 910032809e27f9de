"""Log-probabilities, sampling options, schemas and tools, through the `openai` client."""

import json
from typing import Literal

import pytest
import torch
from pydantic import BaseModel, Field
from transformers import AutoModelForCausalLM, AutoTokenizer

import swarm
from swarm.corpus.chats.templates import CHATML_WITH_TOOLS
from swarm.corpus.tokenizer.codec import TextCodec
from swarm.inference.decoding import Decoding
from swarm.run.opening import run_at
from tests.pretrained import TEMPLATE, save_gpt2, save_llama
from tests.web.serve.calling import GREEDY, HELLO, QUIET, served

pytestmark = QUIET

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Says how warm it is.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"$ref": "#/$defs/City"}},
            "required": ["city"],
            "$defs": {"City": {"enum": ["Oslo", "Lima"]}},
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
_CALLS = "{% for call in m.tool_calls or [] %}CALL{% endfor %}"
_TURNS = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role + ': ' + m.content }}"
    + _CALLS
    + "<|end|>{% endfor %}"
)
_TURNS += "{{ 'assistant: ' if add_generation_prompt }}"
_NAME, _ARGUMENTS = '{"name": "{{ call.function.name }}", ', "{{ call.function.arguments | tojson }}}"
# Each with what a model that was trained on it writes.
FORMS = {
    "tags": (CHATML_WITH_TOOLS, 'Wait.<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'),
    "bare": (
        _TURNS.replace("CALL", f'{_NAME}"parameters": {_ARGUMENTS}'),
        '{"name": "weather", "parameters": {"city": "Oslo"}}',
    ),
    "token": (
        _TURNS.replace("CALL", f'<s>[{_NAME}"arguments": {_ARGUMENTS}]'),
        '<s>[{"name": "weather", "arguments": {"city": "Oslo"}}, {"name": "clock", "arguments": {}}]',
    ),
}


@pytest.fixture(scope="module")
def exported(store, tmp_path_factory):
    folder = swarm.export(store, tmp_path_factory.mktemp("export"))
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def test_echoed_log_probabilities_of_texts_and_ids_are_those_of_transformers(client, exported):
    model, tokenizer = exported
    ids = tokenizer.encode(text := "The cat 山 sat")
    reply = client.completions.create(**GREEDY | {"prompt": [text, ids, "A"], "max_tokens": 2}, echo=True, logprobs=3)
    first, second, third = reply.choices
    assert (first.text, first.logprobs) == (second.text, second.logprobs) and third.index == 2
    assert first.text.startswith(text) and reply.usage.prompt_tokens == 2 * len(ids) + 1
    theirs = model(torch.tensor([ids])).logits[0].log_softmax(-1).detach()
    ours = first.logprobs
    assert (ours.token_logprobs[0], ours.top_logprobs[0], len(ours.tokens)) == (None, None, len(ids) + 2)
    assert ours.token_logprobs[1:-2] == pytest.approx(theirs[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
    assert sorted(ours.top_logprobs[1].values())[-3:] == pytest.approx(sorted(theirs[0].tolist())[-3:], abs=1e-4)
    assert "bytes:\\xe5" in ours.tokens and ours.text_offset[len(ids)] == len(text)
    [scored] = client.completions.create(model="micro", prompt=ids, max_tokens=0, echo=True, logprobs=0).choices
    assert (scored.text, scored.logprobs.token_logprobs) == (text, ours.token_logprobs[:-2])


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_folder_is_served_and_scores_a_prompt_of_several_passes(tmp_path, kind):
    options = {"n_positions": 600} if kind == "gpt2" else {"max_position_embeddings": 600}
    folder = (save_gpt2 if kind == "gpt2" else save_llama)(tmp_path / "model", **options)
    ids = torch.randint(400, (550,), generator=torch.Generator().manual_seed(0))
    with served(folder) as client:
        reply = client.completions.create(model="model", prompt=ids.tolist(), max_tokens=0, echo=True, logprobs=0)
    theirs = AutoModelForCausalLM.from_pretrained(folder)(ids[None]).logits[0].log_softmax(-1)[range(549), ids[1:]]
    assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(theirs.tolist(), abs=1e-3)


def test_a_chats_log_probabilities_are_the_same_when_streamed(client):
    request = {"model": "micro", "messages": HELLO, "seed": 1, "max_tokens": 9, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request).choices[0]
    chunks = [chunk.choices[0].logprobs for chunk in client.chat.completions.create(**request, stream=True)]
    assert [entry for chunk in filter(None, chunks) for entry in chunk.content] == whole.logprobs.content
    assert {len(entry.top_logprobs) for entry in whole.logprobs.content} == {2}
    spelled = b"".join(bytes(entry.bytes) for entry in whole.logprobs.content)
    assert spelled.decode(errors="ignore") == whole.message.content


def test_n_gives_the_texts_of_that_many_seeds_and_top_k_of_one_is_greedy(client):
    def texts(**options):
        return [choice.text for choice in client.completions.create(**GREEDY | {"temperature": 2} | options).choices]

    assert texts(n=3, seed=4) == [*texts(seed=4), *texts(seed=5), *texts(seed=6)] and len(set(texts(n=3))) == 3
    assert texts(extra_body={"top_k": 1}) == texts(temperature=0)


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 1.5}, {"presence_penalty": 2, "frequency_penalty": 0.5}])
def test_penalties_change_greedy_text_as_they_are_defined(client, exported, penalty):
    model, tokenizer = exported
    prompt = tokenizer("The", return_tensors="pt")

    def as_openai(tokens, scores):
        counts = tokens[0, prompt.input_ids.shape[1] :].bincount(minlength=scores.shape[1])
        return scores - 2 * (counts > 0) - 0.5 * counts

    options = penalty if len(penalty) == 1 else {"logits_processor": [as_openai]}
    spare = list(range(len(tokenizer), model.config.vocab_size)) or None
    theirs = model.generate(**prompt, do_sample=False, max_new_tokens=40, suppress_tokens=spare, **options)
    ours = client.completions.create(**GREEDY, extra_body=penalty).choices[0].text
    assert "The" + ours == tokenizer.decode(theirs[0]).replace("\ufffd", "").removesuffix("<|endoftext|>")
    assert ours != client.completions.create(**GREEDY).choices[0].text


class Pet(BaseModel):
    kind: Literal["cat", "dög"]
    name: str = Field(max_length=5)
    legs: int = Field(ge=0, le=8)


def test_even_random_weights_keep_to_a_schema(client):
    reply = client.chat.completions.parse(model="micro", messages=HELLO, response_format=Pet, n=4, seed=0)
    assert len({choice.message.parsed.model_dump_json() for choice in reply.choices}) > 1
    free = client.chat.completions.create(
        model="micro", messages=HELLO, response_format={"type": "json_object"}, n=8, seed=0, max_tokens=3
    )
    assert all(choice.message.content.startswith("{") for choice in free.choices)


def calls_in(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


@pytest.mark.parametrize("template", [TEMPLATE, *(template for template, _ in FORMS.values())], ids=["none", *FORMS])
def test_a_call_that_is_asked_for_fits_its_tool_and_its_result_is_answered(tmp_path, template):
    with served(save_llama(tmp_path / "m", chat_template=template, max_position_embeddings=999)) as client:
        request = {"model": "m", "messages": HELLO, "tools": [WEATHER, CLOCK], "seed": 0}
        for choice in client.chat.completions.create(**request, tool_choice="required", n=6).choices:
            assert choice.finish_reason == "tool_calls"
            assert calls_in(choice.message)[0] in [("clock", {}), *(("weather", {"city": c}) for c in ("Oslo", "Lima"))]
        named = client.chat.completions.create(**request, tool_choice=CLOCK).choices[0].message
        assert (named.content, calls_in(named)) == (None, [("clock", {})])
        result = {"role": "tool", "tool_call_id": named.tool_calls[0].id, "content": "noon"}
        after = client.chat.completions.create(**request | {"messages": [*HELLO, named, result]}, max_tokens=3)
    assert after.usage.completion_tokens


@pytest.mark.parametrize("form", FORMS)
def test_calls_are_read_in_the_templates_own_form(tmp_path, text_file, monkeypatch, form):
    template, answer = FORMS[form]
    folder = save_llama(tmp_path / "m", chat_template=template, max_position_embeddings=999)
    swarm.init(tmp_path / "run", model=folder, data=text_file)
    codec, prompts, feed = TextCodec(run_at(tmp_path / "run").tokenizer), [], Decoding.feed
    monkeypatch.setattr(Decoding, "feed", lambda text: prompts.append(text.prompt) or feed(text))
    expected = [("weather", {"city": "Oslo"}), ("clock", {})][: 2 if form == "token" else 1]

    def ask(client, written, **options):
        tokens = iter([*codec.encode(written), codec.end_of_text])
        monkeypatch.setattr("swarm.inference.decoding.sample", lambda *_: next(tokens))
        with client.chat.completions.stream(model="run", messages=HELLO, **options) as stream:
            return stream.get_final_completion().choices[0]

    with served(tmp_path / "run") as client:
        choice = ask(client, answer, tools=[WEATHER, CLOCK])
        assert (choice.finish_reason, calls_in(choice.message)) == ("tool_calls", expected)
        assert choice.message.content == ("Wait." if form == "tags" else "")
        theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
            HELLO, [WEATHER, CLOCK], add_generation_prompt=True
        )
        assert prompts[0] == theirs["input_ids"]
        for written, options in [(answer[:40], {}), (answer, {"tool_choice": "none"})]:
            choice = ask(client, written, tools=[WEATHER], **options)
            assert (choice.finish_reason, choice.message.content, calls_in(choice.message)) == ("stop", written, [])


def test_a_request_as_open_webui_sends_it_is_answered_by_a_model_without_tools(client):
    tools = [{"type": "function", "function": WEATHER["function"] | {"name": f"tool_{n}"}} for n in range(30)]
    request = {"model": "micro", "messages": HELLO, "temperature": 0, "max_tokens": 9}
    chunks = client.chat.completions.create(**request, tools=tools, stream=True, stream_options={"include_usage": True})
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    assert text == client.chat.completions.create(**request).choices[0].message.content != ""
