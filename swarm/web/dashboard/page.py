"""The page's layout, and what is wired to what."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import gradio as gr
from gradio.block_function import BlockFunction
from gradio.blocks import Block
from pydantic import ValidationError
from starlette.requests import Request

from swarm.inference.sampling import Sampling
from swarm.web.dashboard import limits
from swarm.web.dashboard.access import Access
from swarm.web.dashboard.actions import Actions, http_request
from swarm.web.dashboard.conversation import ChatHistory
from swarm.web.dashboard.panels import PANELS, REFRESH_SECONDS
from swarm.web.dashboard.source import PageState
from swarm.web.dashboard.words import language_of, render, say

Part = TypeVar("Part", bound=Block)

_WRITERS_WAITING = 3
_ANSWER_TOKENS = 300
_UNSEEN: Any = {"show_progress": "hidden", "api_visibility": "private"}
_FOLLOW_THE_LINK = "() => setTimeout(() => document.querySelector('#report a[download]')?.click(), 200)"
_RECALL = "() => swarmMemory.recall('key', 'history')"
_WITH_THE_IMAGE = "async (_, ...others) => [await swarmImage, ...others.slice(0, 6)]"
_KEEP_THE_PASS = "(pass) => swarmMemory.keep('key', pass)"


class _PlainInputs(gr.Blocks):
    def validate_inputs(self, block_fn: BlockFunction, inputs: list[Any]) -> None:
        """Refuse lists and objects. Gradio would download one that looks like a file before a handler could refuse."""
        if any(isinstance(value, dict | list) for value in inputs):
            raise gr.Error("Only text and numbers are taken.", print_exception=False)
        super().validate_inputs(block_fn, inputs)


class Page:
    """The page's components and events, built in English. Each visitor's copy gets its language when it loads."""

    def __init__(self, source: PageState, actions: Actions, access: Access) -> None:
        self._source, self._actions, self._access = source, actions, access
        self._boost_hint: Block | None = None
        self._wording: dict[Block, dict[str, str]] = {}
        self._kept: list[Any] = []  # the boxes whose contents outlast a reload
        # Gradio adds its components' event methods at run time, where a type checker cannot see them.
        self.blocks: Any = _PlainInputs(title="swarmtrain", analytics_enabled=False)
        with self.blocks:
            gr.HTML('<div data-panel="header"></div>', js_on_load=None)
            self._key = self._worded(gr.Textbox, {"label": "admin_key"}, type="password", render=False, scale=3)
            # The browser keeps it, so that the node keeps nothing for a visitor.
            self._history = gr.Textbox(visible="hidden", lines=2, elem_id="history")
            with gr.Tabs() as tabs:
                for tab in ("progress", "swarm"):
                    with self._worded(gr.Tab, {"label": tab}, id=tab):
                        if tab == "progress" and source.booster:
                            self._add_boost()
                        panels = "".join(f'<div data-panel="{name}"></div>' for name in PANELS[tab])
                        gr.HTML(f'<div data-tab="{tab}">{panels}</div>', js_on_load=None)
                with self._worded(gr.Tab, {"label": "generate"}, id="generate") as self._generate_tab:
                    self._add_generate()
                with self._worded(gr.Tab, {"label": "controls"}, id="controls"):
                    self._add_controls()
            self._until_open: Any = gr.Timer(REFRESH_SECONDS, active=False)
            changing = [*self._wording, self._rights, self._key_row, self._key, self._until_open]
            changing += [self._writing, self._chatting, self._conversation, *filter(None, [self._boost_hint])]
            changing += [self._looking, self._image_box, self._sampling]
            greeted = self.blocks.load(self._greet, [self._key, self._history], changing, js=_RECALL, **_UNSEEN)
            kept = [self._history, *self._kept]
            restore = f"() => swarmMemory.restore({json.dumps([box.elem_id for box in kept])})"
            greeted.then(None, None, [tabs, *kept], js=restore, api_visibility="private")
            self._until_open.tick(self._suit_the_run, None, changing, **_UNSEEN)

    def _worded(self, kind: Callable[..., Part], wording: dict[str, str], **settings: object) -> Any:
        part = kind(**{name: say("en", key) for name, key in wording.items()}, **settings)
        self._wording[part] = wording
        return part

    def _add_boost(self) -> None:
        with gr.Row(elem_id="boost"):
            button = self._worded(gr.Button, {"value": "boost"}, variant="primary", scale=0, min_width=140)
            self._boost_hint = gr.HTML(js_on_load=None)
        report = gr.HTML(elem_id="boosted", js_on_load=None)
        # The booster turns a second caller away at once, where Gradio would have it wait.
        button.click(self._actions.boost, None, report, show_progress="hidden", concurrency_limit=None)

    def _add_generate(self) -> None:
        """Add the generation tab: a conversation for a run trained on chats, and a text to continue for any other."""

        def slider(key: str, low: float, high: float, value: float, step: float) -> Any:
            scale = {"minimum": low, "maximum": high, "step": step}
            return self._worded(gr.Slider, {"label": key}, value=value, elem_id=key, **scale)

        def box(label: str, hint: str, **settings: object) -> Any:
            # With no `max_length`, at which a browser would cut a pasted text in silence. The node refuses it instead.
            return self._worded(gr.Textbox, {"label": label, "placeholder": hint}, elem_id=label, **settings)

        def buttons(first: str, *others: str) -> list[Any]:
            with gr.Row():
                start = self._worded(gr.Button, {"value": first}, variant="primary", min_width=80)
                return [start, *(self._worded(gr.Button, {"value": name}, min_width=80) for name in others)]

        with gr.Row():
            with gr.Column(scale=3):
                with gr.Column() as self._writing:
                    prompt = box("prompt", "prompt_hint", lines=2)
                    write, stop_writing = buttons("write", "stop")
                    text = self._worded(gr.Textbox, {"label": "text"}, lines=9, interactive=False, elem_id="text")
                with gr.Column(visible=False) as self._chatting:
                    self._conversation = gr.HTML(elem_id="conversation", js_on_load=None)
                    message = box("message", "message_hint", max_lines=6)
                    send, stop_chatting, new_chat = buttons("send", "stop", "new_chat")
                with gr.Column(visible=False) as self._looking:
                    self._image_box, image = gr.HTML(js_on_load=None), gr.Textbox(visible="hidden")
                    self._question = box("question", "question_hint", max_lines=6)
                    [self._look] = buttons("ask")
                    seen = gr.HTML(elem_id="seen", js_on_load=None)
                about = gr.HTML(elem_id="about", js_on_load=None)
            with gr.Column(scale=1, min_width=260) as self._sampling:
                self._system = box("system", "system_hint", lines=2, visible=False)
                self._length = slider("max_tokens", 1, limits.MOST_TOKENS, Sampling.max_tokens, 1)
                settings = [
                    self._length,
                    slider("temperature", 0, 2, Sampling.temperature, 0.05),
                    slider("top_p", 0.05, 1, Sampling.top_p, 0.05),
                    self._worded(
                        gr.Number, {"label": "seed", "info": "seed_hint"}, value=0, precision=0, elem_id="seed"
                    ),
                ]
        self._kept += [prompt, text, message, self._system, *settings]
        history, settings = self._history, [*settings, self._key]
        queued: Any = {"show_progress": "hidden", "concurrency_limit": _WRITERS_WAITING, "concurrency_id": "writing"}
        writing = gr.on(
            [write.click, prompt.submit], self._actions.generate, [prompt, *settings], [text, about], **queued
        )
        chatting = gr.on(
            [send.click, message.submit],
            self._actions.chat,
            [message, history, self._system, *settings],
            [message, history, self._conversation, about],
            **queued,
        )
        looks = [self._look.click, self._question.submit]
        gr.on(looks, self._actions.look, [image, self._question, *settings], seen, js=_WITH_THE_IMAGE, **queued)
        stop_writing.click(None, cancels=[writing], api_visibility="private")
        stop_chatting.click(None, cancels=[chatting], api_visibility="private")
        # The page runs a click's listeners in turn. As one, it would clear first, and the stream would write again.
        new_chat.click(None, cancels=[chatting], api_visibility="private")
        new_chat.click(self._start_over, None, [history, self._conversation, about], **_UNSEEN)

    def _add_controls(self) -> None:
        self._rights = gr.HTML(elem_id="rights", js_on_load=None)
        if self._access.account:
            gr.LoginButton(icon=None)
        with gr.Row(visible=False, equal_height=True) as self._key_row:
            self._key.render()
            unlock = self._worded(gr.Button, {"value": "unlock"}, scale=1)
        with gr.Row(equal_height=True):
            self._buttons = {
                name: self._worded(gr.Button, {"value": name}, interactive=False, variant=variant, min_width=140)
                for name, variant in (
                    ("merge", "primary"),
                    ("pause", "secondary"),
                    ("resume", "secondary"),
                    ("download", "secondary"),
                )
            }
        with gr.Row(equal_height=True):
            wording = {"label": "guest_box", "placeholder": "guest_box"}
            guest = self._worded(gr.Textbox, wording, container=False, scale=3, min_width=240, elem_id="guest")
            for name in ("admit", "remove", "list_guests"):
                self._buttons[name] = self._worded(gr.Button, {"value": name}, interactive=False, min_width=100)
        report = gr.HTML(elem_id="report", js_on_load=None, min_height=80)
        for name, button in self._buttons.items():
            inputs = [guest, self._key] if name in ("admit", "remove") else self._key
            pressed = button.click(getattr(self._actions, name), inputs, report, api_name=name)
            if name == "download":
                pressed.success(None, js=_FOLLOW_THE_LINK, api_visibility="private")
        unlocked = [self._rights, self._key_row, self._key, *self._buttons.values()]
        tries = [unlock.click, self._key.submit]
        tried = gr.on(tries, self._unlock, self._key, unlocked, **_UNSEEN)
        tried.success(None, self._key, js=_KEEP_THE_PASS, api_visibility="private")

    def _greet(self, key: str | None, history: str | None, request: gr.Request) -> dict[Block, Any]:
        """Set a loading page's language, rights and chat. `key` and `history` are what it had before a reload."""
        asked, chat = http_request(request), ChatHistory()
        language = language_of(asked)
        with suppress(ValidationError):
            chat = ChatHistory.read(history)
        changes = {
            part: gr.update() | {name: say(language, key) for name, key in wording.items()}
            for part, wording in self._wording.items()
        }
        if self._boost_hint:
            changes[self._boost_hint] = gr.update(value=render(language, "boost_hint"))
        changes[self._conversation] = gr.update(value=render(language, "conversation", chat=chat))
        for part, change in (*self._rights_of(asked, key).items(), *self._suit_the_run(request).items()):
            changes[part] = changes.get(part, {}) | change
        return changes

    def _suit_the_run(self, request: gr.Request) -> dict[Block, Any]:
        """Adapt the page to the kind of run. A Space's page may load before its run is open, and then asks again."""
        language, live = language_of(http_request(request)), self._source.live
        changes: dict[Block, Any] = {self._until_open: gr.update(active=live is None)}
        if live and live.run.architecture.lora:
            changes[self._buttons["download"]] = gr.update(value=say(language, "download_adapter"))
        if live and live.run.architecture.vision:
            writes = not live.run.architecture.is_classifier
            changes |= {
                self._generate_tab: gr.update(label=say(language, "image_tab")),
                self._writing: gr.update(visible=False),
                self._looking: gr.update(visible=True),
                self._image_box: gr.update(value=render(language, "image_box")),
                self._question: gr.update(visible=writes),
                self._look: gr.update(value=say(language, "ask" if writes else "classify")),
                self._sampling: gr.update(visible=writes),
            }
        elif live and live.run.is_chat:
            changes |= {
                self._generate_tab: gr.update(label=say(language, "chat")),
                self._writing: gr.update(visible=False),
                self._chatting: gr.update(visible=True),
                self._system: gr.update(visible=True),
                self._length: gr.update(value=_ANSWER_TOKENS),
            }
        return changes

    def _start_over(self, request: gr.Request) -> tuple[str, str, str]:
        return "", render(language_of(http_request(request)), "conversation", chat=ChatHistory()), ""

    def _unlock(self, key: str | None, request: gr.Request) -> dict[Block, Any]:
        return self._rights_of(http_request(request), key, has_tried=True)

    def _rights_of(self, asked: Request, key: str | None, has_tried: bool = False) -> dict[Block, Any]:
        """Enable or disable the owner's controls.

        The key's box is left holding the pass, or nothing. So a wrong key is not tried again with each message.
        """
        language, owners_pass = language_of(asked), self._access.unlock(asked, key)
        is_owner = self._access.is_owner(asked, owners_pass)
        has_key, account = bool(self._access.admin_key), self._access.account
        rights = render(language, "rights", is_owner=is_owner, has_tried=has_tried, has_key=has_key, account=account)
        return {
            self._rights: gr.update(value=rights),
            self._key: gr.update(value=owners_pass),
            self._key_row: gr.update(visible=has_key and not is_owner),
            **{button: gr.update(interactive=is_owner) for button in self._buttons.values()},
        }
