"""lm-evaluation-harness's tasks on our engines. Importing this imports the harness."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import lm_eval
import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from swarm.corpus.tokenizer.codec import TextCodec
from swarm.engines.protocol import Compute, Feed, KvCache
from swarm.errors import SwarmError, one_line
from swarm.inference.decoding import PROMPT_TOKENS_AT_ONCE, Decoding
from swarm.inference.generation import decoder_for
from swarm.inference.sampling import Odds, Sampling
from swarm.run.models import FixedModel
from swarm.run.opening import device_for, retry
from swarm.system.files import user_path

_BATCH = 8  # texts that are generated together


class _Model(TemplateLM):  # type: ignore[misc]
    """Answers the harness's three kinds of request as its Transformers back end does."""

    def __init__(self, model: FixedModel, compute: Compute) -> None:
        super().__init__()
        self._run, self._codec, self.max_length = model.run, TextCodec(model.run.tokenizer), model.run.full_context
        self._predictor = retry(lambda: decoder_for(model.run, self.max_length, device_for(model.run), compute))
        self._predictor.set_weights(model.head.weights)
        self._cache = KvCache()

    @property
    def eot_token_id(self) -> int:
        return self._codec.end_of_text

    @property
    def prefix_token_id(self) -> int:
        return self._codec.special_ids.get(self._codec.spec.special_tokens.get("bos_token", ""), self.eot_token_id)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokens, opening = self._codec.encode(string), self._codec.opening
        has_its_own = add_special_tokens is None and tokens[len(opening) :][:1] == opening
        return tokens[len(opening) :] if add_special_tokens is False or has_its_own else tokens

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        return [self._score(context, continuation) for _, context, continuation in requests]

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        texts = (self.tok_encode(request.args[0]) for request in requests)
        windows = (get_rolling_token_windows(text, self.prefix_token_id, self.max_length, 1) for text in texts)
        return [sum(self._score(*make_disjoint_window(window))[0] for window in each) for each in windows]

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        texts, waiting = [], (self._start(*request.args) for request in requests)
        while batch := list(islice(waiting, _BATCH)):
            while going := [text for text, stops in batch if not (text.is_done or self._cut(text, stops)[1])]:
                for text, logits in zip(going, self._predictor.decode([text.feed() for text in going]), strict=True):
                    text.take(logits)
            texts += [self._cut(text, stops)[0] for text, stops in batch]
        return texts

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        """Return the continuation's log-probability, and whether it is the greedy text."""
        text = [*context, *continuation][-self.max_length - 1 :]
        first, held = max(1, len(text) - len(continuation)), self._cache.tokens
        # A question's choices follow one another, so most of it is usually in the cache.
        kept = next((n for n, pair in enumerate(zip(held, text, strict=False)) if pair[0] != pair[1]), len(held))
        del held[min(kept, first - 1) :]
        total, is_greedy = 0.0, True
        for start in range(len(held), len(text) - 1, PROMPT_TOKENS_AT_ONCE):
            end = min(start + PROMPT_TOKENS_AT_ONCE, len(text) - 1)
            targets = text[max(first, start + 1) : end + 1]
            [logits] = self._predictor.decode([Feed(self._cache, text[start:end], len(targets))])
            total += sum(Odds.of(*pair, 0).logprob for pair in zip(targets, logits, strict=True))
            is_greedy &= np.array_equal(logits.argmax(1), targets)
        return total, is_greedy

    def _start(self, prompt: str, given: dict[str, Any]) -> tuple[Decoding, list[str]]:
        options = normalize_gen_kwargs(given)
        count = min(options["max_gen_toks"], self.max_length - 1)
        temperature = options.get("temperature", 1.0) if options.get("do_sample") else 0.0
        sampling = Sampling(count, temperature, options.get("top_p", 1.0), top_k=options.get("top_k", 0))
        tokens = self.tok_encode(prompt)[count - self.max_length :] or [self.prefix_token_id]
        text = Decoding(
            tokens, sampling, context=self.max_length, vocabulary=self._codec.size, stop_tokens=self._run.stop_tokens
        )
        return text, [stop for stop in options["until"] if stop]

    def _cut(self, text: Decoding, stops: Sequence[str]) -> tuple[str, bool]:
        written = self._codec.decode(token for token in text.written if token not in self._codec.special_ids.values())
        places = [written.index(stop) for stop in stops if stop in written]
        return written[: min(places, default=None)], bool(places)


def run_tasks(model: FixedModel, names: Sequence[str], compute: Compute) -> dict[str, dict[str, float]]:
    """Return each task's metrics. A name is one of the harness's tasks, or the path of a task's YAML file."""
    files = {name: user_path(name) for name in names if Path(name).suffix.lower() in (".yaml", ".yml")}
    if missing := [name for name, path in files.items() if not path.is_file()]:
        raise SwarmError(f"There is no task file {missing[0]}. Check its path.")
    manager = TaskManager(include_defaults=len(files) < len(names))  # listing its own takes seconds
    if unknown := [name for name in names if name not in files and name not in manager.all_tasks]:
        raise SwarmError(f"lm-evaluation-harness has no task {unknown[0]!r:.80}. `lm-eval ls tasks` lists them.")
    ours, tasks = _Model(model, compute), [str(files.get(name, name)) for name in names]
    try:
        # It would ask git about the current folder, and let that print an error.
        with mock.patch("lm_eval.evaluator.get_git_commit_hash", create=True):
            results = lm_eval.simple_evaluate(ours, tasks=tasks, task_manager=manager, log_samples=False)["results"]
    except SwarmError:
        raise
    except Exception as error:  # of a task's file, its data set or the network
        cause = one_line(f"{type(error).__name__}: {error}", 400)
        raise SwarmError(f"lm-evaluation-harness could not run {', '.join(names)}: {cause}.") from error
    return {
        task: {
            key.removesuffix(",none"): float(value)
            for key, value in metrics.items()
            if "," in key and isinstance(value, int | float) and np.isfinite(value)
        }
        for task, metrics in results.items()
    }
