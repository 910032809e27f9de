"""What the buttons do. Anyone can call these over HTTP, whatever the page shows, so each checks who is asking."""

from collections.abc import Callable, Iterator
from concurrent.futures import wait
from functools import partial
from html import escape

import gradio as gr
from pydantic import ValidationError
from starlette.requests import Request

from swarm.api import controls
from swarm.errors import SwarmError
from swarm.inference.sampling import Sampling
from swarm.node.live import LiveRun
from swarm.run.opening import open_history
from swarm.run.records import State
from swarm.run.steering import steer
from swarm.web.dashboard import limits
from swarm.web.dashboard.access import Access
from swarm.web.dashboard.booster import NoBoost
from swarm.web.dashboard.conversation import ChatHistory, Conversation, TooLong
from swarm.web.dashboard.downloads import TICKET_SECONDS, Tickets
from swarm.web.dashboard.generation_thread import Draft, GenerationThread, ImageQuestion, Prompt
from swarm.web.dashboard.source import PageState
from swarm.web.dashboard.words import language_of, render, say

_SECONDS_BETWEEN_PIECES = 0.1  # Gradio's cost for each message is many times a small model's for a token


class Actions:
    """The handlers of the page's buttons."""

    def __init__(self, source: PageState, access: Access, generation: GenerationThread, tickets: Tickets) -> None:
        self._source, self._access, self._generation, self._tickets = source, access, generation, tickets
        self._allowance = limits.RateLimit()
        self._writing_access = access.counting_apart()  # a page sends whatever is in the key's box with each text

    def generate(
        self,
        prompt: str | None,
        max_tokens: int,
        temperature: float,
        top_p: float,
        seed: int | None,
        key: str | None,
        request: gr.Request,
    ) -> Iterator[tuple[str, str]]:
        """Continue a prompt. Yield the text so far, and a line about it."""
        asked, prompt = http_request(request), prompt or ""
        language = language_of(asked)
        _check_lengths(language, prompt)
        sampling = _sampling(language, max_tokens, temperature, top_p, seed)
        try:
            for draft, is_done in self._write(asked, key, prompt, sampling):
                yield prompt + draft.text, _about(language, draft, sampling) if is_done else ""
        except SwarmError as error:
            yield "", render(language, "failure", error=str(error))

    def chat(
        self,
        message: str | None,
        history: str | None,
        system: str | None,
        max_tokens: int,
        temperature: float,
        top_p: float,
        seed: int | None,
        key: str | None,
        request: gr.Request,
    ) -> Iterator[tuple[object, str, str, str]]:
        """Answer a message. Yield the message box, the next history, the conversation and a line about the answer."""
        asked, message, system = http_request(request), (message or "").strip(), (system or "").strip()
        language = language_of(asked)
        _check_lengths(language, message, system)
        if not message:
            raise _refusal(say(language, "no_message"))
        try:
            conversation = Conversation(message=message, earlier=ChatHistory.read(history).shortened(), system=system)
        except ValidationError:
            raise _refusal(say(language, "bad_history")) from None
        sampling = _sampling(language, max_tokens, temperature, top_p, seed)

        def shown(chat: ChatHistory) -> tuple[str, str]:
            return chat.write(), render(language, "conversation", chat=chat)

        box: object = ""
        try:
            for draft, is_done in self._write(asked, key, conversation, sampling):
                about = _about(language, draft, sampling) if is_done else ""
                yield box, *shown(conversation.answered(draft.text)), about
                box = gr.skip()  # the next message may be half typed
        except SwarmError as error:
            is_long = isinstance(error, TooLong)
            reason = say(language, "over_context", most=self._live(asked).run.context) if is_long else str(error)
            yield message, *shown(conversation.earlier), render(language, "failure", error=reason)

    def look(
        self,
        image: str | None,
        question: str | None,
        max_tokens: int,
        temperature: float,
        top_p: float,
        seed: int | None,
        key: str | None,
        request: gr.Request,
    ) -> Iterator[str]:
        """Classify an image, which is a data URL, or answer a question about it."""
        asked, question = http_request(request), (question or "").strip()
        language = language_of(asked)
        _check_lengths(language, question)
        if not image:
            raise _refusal(say(language, "no_image"))
        sampling = _sampling(language, max_tokens, temperature, top_p, seed)
        try:
            for draft, is_done in self._write(asked, key, ImageQuestion(image, question), sampling):
                yield render(language, "seen", draft=draft, is_done=is_done)
        except SwarmError as error:
            yield render(language, "failure", error=str(error))

    def boost(self, request: gr.Request) -> Iterator[str]:
        """Run a GPU boost for anyone, since the GPU's time is their own. `spaces` finds the request in this thread."""
        asked, booster = http_request(request), self._source.booster
        language, live = language_of(asked), self._live(asked)
        yield ""  # in place of the last try's report
        try:
            if booster is None or live.node is None:
                raise NoBoost("boost_needs_node")
            booster.boost(live.replica, self._access.visitor(asked))
        except NoBoost as refusal:
            yield render(language, "failure", error=f"{say(language, refusal.phrase)} {refusal.detail}")
        except SwarmError as error:
            yield render(language, "failure", error=str(error))
        else:
            yield render(language, "thanks")

    def merge(self, key: str | None, request: gr.Request) -> str:
        return self._steer(_merge, key, request)

    def pause(self, key: str | None, request: gr.Request) -> str:
        return self._steer(partial(_change_state, "paused"), key, request)

    def resume(self, key: str | None, request: gr.Request) -> str:
        return self._steer(partial(_change_state, "running"), key, request)

    def list_guests(self, key: str | None, request: gr.Request) -> str:
        return self._steer(
            lambda store, language: render(language, "guests", guests=controls.admit(store)), key, request
        )

    def admit(self, guest: str | None, key: str | None, request: gr.Request) -> str:
        return self._steer(partial(_decide, guest, False), key, request)

    def remove(self, guest: str | None, key: str | None, request: gr.Request) -> str:
        return self._steer(partial(_decide, guest, True), key, request)

    def download(self, key: str | None, request: gr.Request) -> str:
        asked = self._require_owner(key, request)
        run = self._live(asked).run
        ticket, minutes = self._tickets.issue(), TICKET_SECONDS / 60
        return render(language_of(asked), "download", ticket=ticket, minutes=minutes, run=run)

    def _write(
        self, asked: Request, key: str | None, prompt: Prompt, sampling: Sampling
    ) -> Iterator[tuple[Draft, bool]]:
        """Generate a text. Yield the draft as it grows, and whether it is done."""
        live, is_owner = self._live(asked), self._writing_access.is_owner(asked, key)
        if not is_owner and not self._allowance.admit(self._access.visitor(asked)):
            raise _refusal(say(language_of(asked), "too_often"))
        seconds = limits.OWNER_SECONDS if is_owner else limits.VISITOR_SECONDS
        draft, writing = self._generation.begin(live, prompt, sampling, seconds)
        if not is_owner:
            writing.add_done_callback(lambda _: self._allowance.charge(draft.seconds))
        try:
            while not wait([writing], _SECONDS_BETWEEN_PIECES).done:
                yield draft, False
            writing.result()
            yield draft, True
        finally:
            draft.is_wanted = False

    def _require_owner(self, key: str | None, request: gr.Request) -> Request:
        asked = http_request(request)
        if not self._access.is_owner(asked, key):
            raise _refusal(say(language_of(asked), "wrong_key" if key else "owner_only"))
        return asked

    def _steer(self, control: Callable[[str, str], str], key: str | None, request: gr.Request) -> str:
        """Run a control for the owner only.

        `control` takes the store's address and a language, and returns a report.
        """
        asked = self._require_owner(key, request)
        try:
            return control(self._live(asked).run.store.address, language_of(asked))
        except SwarmError as error:
            return render(language_of(asked), "failure", error=str(error))

    def _live(self, asked: Request) -> LiveRun:
        if live := self._source.live:
            return live
        raise _refusal(say(language_of(asked), "not_open"))


def http_request(request: gr.Request) -> Request:
    if request.request is None:
        raise _refusal(say("en", "owner_only"))
    return request.request


def _merge(store: str, language: str) -> str:
    return render(language, "merged", result=controls.merge(store))


def _decide(guest: str | None, remove: bool, store: str, language: str) -> str:
    if not (guest := (guest or "").strip()):
        raise SwarmError(say(language, "no_guest_named"))
    return render(language, "guests", guests=controls.admit(store, guest, remove=remove))


def _change_state(state: State, store: str, language: str) -> str:
    _, history = open_history(store)
    if history.newest.state == "finished":
        return render(language, "finished", store=store, best=history.better_round())
    return render(language, "steered", result=steer(store, state))


def _check_lengths(language: str, *texts: str) -> None:
    if max(map(len, texts)) > limits.LONGEST_PROMPT:
        raise _refusal(say(language, "prompt_too_long", most=limits.LONGEST_PROMPT))


def _sampling(language: str, max_tokens: int, temperature: float, top_p: float, seed: int | None) -> Sampling:
    try:
        return Sampling(min(int(max_tokens), limits.MOST_TOKENS), temperature, top_p, seed or None)
    except (SwarmError, TypeError, ValueError):
        raise _refusal(say(language, "bad_sampling")) from None


def _about(language: str, draft: Draft, sampling: Sampling) -> str:
    return render(language, "written", draft=draft, is_full=len(draft.pieces) == sampling.max_tokens)


def _refusal(message: str) -> gr.Error:
    return gr.Error(escape(message, quote=False), title="swarmtrain", print_exception=False)
