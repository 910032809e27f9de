"""Chat templates: the two defaults, and running any of them in a sandbox as Transformers would."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from swarm.errors import SwarmError

# For a model that learns its embeddings from these chats.
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# For a pretrained base. Chat tokens that it never saw have nearly equal embeddings, which LoRA cannot pull apart.
PLAIN = (
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% for message in messages %}"
    "{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)


class TemplateRefusal(SwarmError):
    """The template will not render these messages."""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        sandbox.globals |= {**special_tokens, "tools": None, "documents": None}
        try:
            self._template = sandbox.from_string(source)
        except (TemplateError, RecursionError) as error:
            raise SwarmError(
                f"The model's chat template is not valid Jinja ({error}). Correct its chat_template.jinja."
            ) from None

    def render(self, messages: Sequence[Mapping[str, str]], *, open_answer: bool = False) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=open_answer)
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateRefusal(
                f"The model's chat template refuses this chat ({error!s:.300}). Change the chat to suit it."
            ) from None


class _GenerationTag(Extension):
    """Some templates wrap answers in {% generation %}, which prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
