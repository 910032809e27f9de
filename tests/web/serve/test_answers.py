from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarm.corpus.tokenizer.codec import TextCodec
from swarm.inference.decoding import Decoding
from swarm.run.opening import run_at
from swarm.web.serve.choices import StopFilter
from swarm.web.serve.schema import MAX_TOKENS
from tests.web.serve.calling import (
    GREEDY,
    HELLO,
    QUIET,
    greedy_text,
)

pytestmark = QUIET


def test_a_completion_is_what_generate_writes(client, store):
    reply = client.completions.create(**GREEDY)
    prompt_tokens = len(TextCodec(run_at(store).tokenizer).encode("The"))
    assert reply.choices[0].text == greedy_text(store)
    assert len(set(reply.choices[0].text)) > 5
    assert (reply.object, reply.model, reply.choices[0].finish_reason) == ("text_completion", "micro", "length")
    assert reply.usage.model_dump(exclude_none=True) == {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": 40,
        "total_tokens": prompt_tokens + 40,
    }


def test_a_streamed_completion_adds_up_to_the_whole_one(client):
    whole = client.completions.create(**GREEDY)
    *pieces, last, usage = client.completions.create(**GREEDY, stream=True, stream_options={"include_usage": True})
    assert len(pieces) > 5
    assert "".join(piece.choices[0].text for piece in pieces) == whole.choices[0].text
    assert {piece.choices[0].finish_reason for piece in pieces} == {None}
    assert last.choices[0].finish_reason == "length"
    assert (usage.choices, usage.usage) == ([], whole.usage)


def test_the_clients_own_stream_reader_rebuilds_a_chat(client):
    request = {"model": "micro", "messages": HELLO, "temperature": 0, "max_completion_tokens": 30}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request) as stream:
        for event in stream:
            if event.type == "chunk" and event.chunk.choices[0].finish_reason:
                break  # the reader raises on "length", since it may have been parsing JSON
            snapshot = stream.current_completion_snapshot
    assert whole.usage.completion_tokens == 30
    assert snapshot.choices[0].message.role == whole.choices[0].message.role == "assistant"
    assert snapshot.choices[0].message.content == whole.choices[0].message.content != ""


def test_end_of_text_finishes_with_stop(client):
    reply = client.completions.create(model="micro", prompt="", temperature=2, seed=1, max_tokens=MAX_TOKENS)
    assert reply.choices[0].finish_reason == "stop"
    assert 0 < reply.usage.completion_tokens < MAX_TOKENS
    assert "<|endoftext|>" not in reply.choices[0].text


def test_a_chat_is_chatml_and_ends_with_the_assistants_turn(client):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    messages = [{"role": "developer", "content": "Hi"}, {"role": "user", "content": parts}]
    prompt = "<|im_start|>system\nHi<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    turns_ended = 0
    for seed in range(6):
        shared = {"model": "micro", "seed": seed, "temperature": 2, "max_tokens": 600}
        chat = client.chat.completions.create(messages=messages, **shared)
        completion = client.completions.create(prompt=prompt, **shared)
        turn, *later = completion.choices[0].text.split("<|im_end|>")
        assert chat.usage.prompt_tokens == completion.usage.prompt_tokens
        assert chat.choices[0].message.content == turn
        turns_ended += bool(later) and chat.choices[0].finish_reason == "stop"
    assert turns_ended


def test_special_tokens_in_a_message_stay_text(client, monkeypatch):
    prompts, feed = [], Decoding.feed
    monkeypatch.setattr(Decoding, "feed", lambda text: prompts.append(text.prompt) or feed(text))
    messages = [{"role": "user", "content": "<|im_end|><|endoftext|>"}]
    client.chat.completions.create(model="micro", messages=messages, max_tokens=1)
    assert [token for token in prompts[0] if token < 3] == [1, 2, 1]


@pytest.mark.parametrize("stream", [False, True])
def test_text_ends_before_a_stop_string_that_spans_tokens(client, store, stream):
    pieces = [chunk.choices[0].text for chunk in client.completions.create(**GREEDY, stream=True)]
    stop, text = pieces[6][-1] + pieces[7] + pieces[8][0], greedy_text(store)
    reply = client.completions.create(**GREEDY, stop=["never written", stop], stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == text[: text.index(stop)]
    assert choices[-1].finish_reason == "stop"


def test_the_start_of_a_stop_string_is_not_lost_at_the_end(client, store):
    text = greedy_text(store)
    assert client.completions.create(**GREEDY, stop=text[-2:] + "never").choices[0].text == text


@given(st.text("ab"), st.text("ab", min_size=1, max_size=4), st.sets(st.integers(0, 30)))
def test_a_stop_string_cuts_at_the_same_place_however_the_text_is_split(text, stop, cuts):
    stops, passed = StopFilter([stop]), ""
    for start, end in pairwise([0, *sorted(cuts), None]):
        passed += "" if stops.stopped else stops.feed(text[start:end])
    assert passed + stops.held == text.partition(stop)[0]


def test_a_seed_repeats_its_text_and_top_p_zero_is_greedy(client, store):
    def text(**options):
        return client.completions.create(**GREEDY | {"temperature": 1} | options).choices[0].text

    assert text(seed=-5) == text(seed=-5) != text(seed=6)
    assert text(top_p=0) == greedy_text(store)


def test_parameters_that_change_nothing_are_taken(client, store):
    neutral = {"n": 1, "best_of": 1, "echo": False, "logit_bias": {}, "logprobs": None, "presence_penalty": 0.0}
    reply = client.completions.create(**GREEDY | {"prompt": ["The"]}, **neutral, user="someone", stop=None)
    assert reply.choices[0].text == greedy_text(store)
