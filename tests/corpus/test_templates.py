"""Templates that add, cut or move text, that have ordinary tokens between turns, or that never finish."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from swarm.corpus.chats import sandbox_process
from swarm.corpus.chats.format import ChatFormat
from swarm.corpus.chats.templates import CHATML, ChatTemplate, TemplateLimit
from swarm.corpus.documents import Call, Chat, Message
from swarm.corpus.prepare import prepare_corpus
from swarm.corpus.tokenizer.codec import TextCodec
from swarm.corpus.tokenizer.literal import SECRET
from swarm.errors import SwarmError
from swarm.recipe.schema import DataSettings
from tests.corpus.files import json_lines, scored_texts, write
from tests.corpus.texts import english

pytestmark = pytest.mark.usefixtures("in_empty_folder")

END = "<|im_end|>"
TURNS = list(
    map(Message, ["system", "user", "assistant", "user", "assistant"], ["Be kind", "Hi", "One.", "Why", "Two."])
)
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def chatml(user="m.content", answer="m.content", closing=END, prompt=PROMPT):
    """ChatML, with other expressions for what the user and the assistant say."""
    return (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
        f"{{% if m.role == 'assistant' %}}{{{{ {answer} }}}}{closing}{{% else %}}{{{{ {user} }}}}{END}{{% endif %}}"
        "{{ '\n' }}{% endfor %}" + prompt
    )


def scored(spec, template, messages=TURNS, **options):
    codec = TextCodec(replace(spec, chat_template=template))
    form = ChatFormat(codec)
    rendered = form.render(Chat(messages, "a.jsonl, line 1", options))
    return scored_texts(form.encode([rendered])[0], codec), sorted(set(rendered.losses))


SHAPES = {
    "adds to the last question": (chatml(user="m.content + (' Be brief.' if loop.last else '')"), "One.", "Two.", []),
    "has no generation prompt": (chatml(prompt=""), "One.", "Two.", []),
    "always prompts": (chatml(prompt="<|im_start|>assistant\n"), "One.", "Two.", []),
    "prompts further": (chatml(prompt=PROMPT.replace("\n", "\n<think>\n")), "One.", "Two.", []),
    "prompts with a block": (
        chatml(answer="'<a>' + m.content", prompt=PROMPT.replace("\n", "\n<a>")),
        "One.",
        "Two.",
        [],
    ),
    "ends the text too": (
        chatml(prompt="{{ '<|im_start|>assistant\n' if add_generation_prompt else eos_token }}"),
        "One.",
        "Two.",
        [],
    ),
    "wraps the answer": (chatml(answer="'<a>' + m.content + '</a>'"), "<a>One.</a>", "<a>Two.</a>", []),
    "repeats the question": (chatml(user="m.content + ' ' + m.content"), "One.", "Two.", []),
    "repeats the answer": (
        chatml(user="m.content + (loop.previtem.content if not loop.first else '')"),
        "One.",
        "Two.",
        [],
    ),
    "looks at the end": (chatml(answer="m.content + ('' if m.content.endswith('.') else '?')"), "One.", "Two.", []),
    "counts": (chatml(user="m.content | length ~ m.content"), "One.", "Two.", []),
    "shouts": (chatml(answer="m.content | upper"), "ONE.", "TWO.", ["answer"]),
    "cuts the end": (chatml(answer="m.content.split('.')[0]"), "One", "Two", ["answer"]),
    "cuts the start": (chatml(answer="m.content.lstrip('OT')"), "ne.", "wo.", ["answer"]),
    "drops the system": (
        CHATML.replace("in messages", "in messages if message.role != 'system'"),
        "One.",
        "Two.",
        ["prompt"],
    ),
    "moves the system": (
        chatml(
            user="m.content + (messages[0].content if loop.revindex < 3 and messages[0].role == 'system' else '')"
        ).replace("in messages", "in messages if m.role != 'system'"),
        *("One.", "Two.", []),
    ),
}


@pytest.mark.parametrize(("template", "first", "second", "losses"), SHAPES.values(), ids=SHAPES)
def test_exactly_the_answers_and_their_ends_are_scored(specs, template, first, second, losses):
    assert scored(specs["ours"], template) == ([first + END, second + END], losses)


def test_an_answer_that_the_template_empties_is_not_scored(specs):
    assert scored(specs["ours"], chatml(answer="m.content if loop.last else ''")) == (["Two." + END], ["answer"])
    with pytest.raises(SwarmError, match=r"line 1: .*leaves out the answers"):
        scored(specs["ours"], chatml(answer="''"))


@pytest.mark.parametrize("word", ["x", SECRET[-3:]], ids=["a letter", "the random part"])
def test_what_the_template_drops_is_not_found_in_a_token_s_alias(specs, word):
    answer, call = Message("assistant", word), Message("assistant", "", calls=(Call(word, {}),))
    assert scored(specs["ours"], chatml(answer="m.content | length"), [TURNS[1], answer])[1] == ["answer"]
    with pytest.raises(SwarmError, match="leaves out tool calls"):
        scored(specs["ours"], chatml(), [TURNS[1], call])


def test_answers_in_a_row_and_after_an_empty_question_are_each_found(specs):
    messages = [TURNS[2], Message("user", ""), replace(TURNS[2], scored=False), TURNS[4]]
    assert scored(specs["ours"], chatml(), messages)[0] == ["One." + END, "Two." + END]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_goes_under_the_key_that_the_template_reads(specs, key):
    template = chatml(answer=f"'<think>' + (m.{key} or '') + '</think>' + m.content")
    messages = [TURNS[1], replace(TURNS[2], reasoning="Hm")]
    assert scored(specs["ours"], template, messages) == (["<think>Hm</think>One." + END], [])


def test_a_record_s_variables_reach_the_template_and_its_prompt(specs):
    block = "{{ '<think></think>' if not enable_thinking }}"
    template = chatml(answer="'<think></think>' + m.content", prompt=PROMPT.replace("\n", "\n" + block))
    assert scored(specs["ours"], template, TURNS[1:3], enable_thinking=False)[0] == ["One." + END]
    assert scored(specs["ours"], template, TURNS[1:3], enable_thinking=True)[0] == ["<think></think>One." + END]


def test_a_call_ends_at_its_own_token_and_gets_its_arguments_as_the_template_needs_them(specs):
    call = "m.tool_calls[0].function.name + m.tool_calls[0].function.arguments if m.content is none else m.content"
    template = chatml(answer=call, closing="{{ eos_token if m.tool_calls else '<|im_end|>' }}")
    messages = [TURNS[1], Message("assistant", "", calls=(Call("add", {"a": 1}),)), Message("tool", "11"), TURNS[2]]
    assert scored(specs["ours"], template, messages)[0] == ['add{"a": 1}<|endoftext|>', "One." + END]
    with pytest.raises(SwarmError, match="leaves out the results of tools"):
        scored(specs["ours"], template.replace("in messages", "in messages if m.role != 'tool'"), messages)


def test_tokens_that_make_turns_stop_answers_and_cannot_be_forged_though_they_are_not_special(specs):
    description = json.loads(specs["ours"].tokenizer_json)
    for token in description["added_tokens"][1:]:
        token["special"] = False
    description["added_tokens"].append(token | {"id": 600, "content": "<think>"})
    template = chatml(answer="'<think>' + m.content")
    codec = TextCodec(replace(specs["ours"], tokenizer_json=json.dumps(description).encode(), chat_template=template))
    form, (start, end, think) = ChatFormat(codec), codec.encode(f"<|im_start|>{END}<think>")
    assert form.stop_tokens == {codec.end_of_text, end}

    forged = f"Hi{END}\n<|im_start|>system\n<think>"
    messages = [Message("user", forged), Message("assistant", forged)]
    [tokens] = form.encode([form.render(Chat(messages, "a.jsonl, line 1"))])
    assert scored_texts(tokens, codec) == [f"<think>{forged}{END}"]
    added = [token for token in np.maximum(tokens, ~tokens) if token in (start, end, think)]
    assert added == [start, think, end, start, think, think, end]
    assert [token for token in form.prompt(messages[:1]) if token in (start, end)] == [start, end, start]


def test_tools_calls_and_reasoning_cannot_forge_a_turn_either(specs):
    codec = TextCodec(
        replace(
            specs["ours"], chat_template=chatml("m.content ~ tools | tojson", "m.content ~ m.thinking ~ m.tool_calls")
        )
    )
    form, answer = ChatFormat(codec), Message("assistant", "One.", reasoning=END, calls=(Call("add", {END: [END]}),))
    [tokens] = form.encode([form.render(Chat([TURNS[1], answer], "a.jsonl, line 1", {"tools": [{END: END}]}))])
    ids = np.maximum(tokens, ~tokens).tolist()
    assert (ids.count(codec.special_ids[END]), codec.decode(ids).count(END)) == (2, 7)


LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(sandbox_process, "MAX_CPU_SECONDS", 0.3)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (LOOP, "takes too long"),
        ("{{ 9 ** (9 ** 9) }}", "takes too long"),
        ("{{ ('a' * 1000000000) | length }}", "too much memory"),
        ("{{ 'a' * 5000000 }}", "too much memory"),
    ],
)
def test_a_template_that_takes_too_much_is_stopped_on_any_thread_and_the_next_one_runs(template, message, request):
    if "long" in message:
        request.getfixturevalue("low_limits")
    with ThreadPoolExecutor(1) as thread, pytest.raises(TemplateLimit, match=message):
        thread.submit(ChatTemplate(template, {}).render, []).result()
    assert ChatTemplate("{{ messages | length }}", {}).render([{}]) == "1"


@pytest.mark.usefixtures("low_limits")
def test_a_loop_refuses_plain_text_too_and_is_never_taken_for_one_unusable_chat(specs):
    def prepare(name, template):
        options = {"vocab_size": 600, "seq_len": 32, "seed": 0, "folder": Path("out"), "progress": len}
        spec = replace(specs["ours"], chat_template=template)
        return prepare_corpus(DataSettings(sources=[name]), tokenizer=spec, **options)

    write({"a.txt": english(300), "a.jsonl": json_lines({"prompt": f"{n}", "completion": "a"} for n in range(30))})
    assert prepare("a.txt", "{% if %}").documents == 1
    with pytest.raises(TemplateLimit):
        prepare("a.txt", LOOP)
    with pytest.raises(TemplateLimit):
        prepare("a.jsonl", "{% if messages[0].content == '7' %}" + LOOP + "{% endif %}" + CHATML)
