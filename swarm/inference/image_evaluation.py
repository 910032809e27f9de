"""An image model's loss and accuracy, on its held-out examples or on any others."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice

from swarm.corpus.batches import as_rows, scoring_batch
from swarm.corpus.images.files import file_set
from swarm.corpus.images.reading import Classes, ExampleReader, chat_examples
from swarm.corpus.progress import show_progress
from swarm.corpus.tokenizer.codec import TextCodec
from swarm.engines.protocol import Compute
from swarm.errors import SwarmError
from swarm.inference.evaluation import Evaluation
from swarm.model.examples import Example
from swarm.model.pixels import whole_image
from swarm.run.mix import reading_settings
from swarm.run.models import FixedModel
from swarm.run.opening import device_for, retry
from swarm.run.run import Run
from swarm.run.scoring import held_out_rows, predictor_for

log = logging.getLogger(__name__)

_EXAMPLES_AT_ONCE = 32


def evaluate_images(model: FixedModel, keys: Mapping[str, object], compute: Compute) -> Evaluation:
    run, seq_len = model.run, model.run.recipe.train.seq_len
    examples = _read(run, keys) if "data.sources" in keys else iter(held_out_rows(run))
    predictor = retry(lambda: predictor_for(run, seq_len, device=device_for(run), compute=compute))
    predictor.set_weights(model.head.weights)
    nats, targets, correct, count = 0.0, 0, 0, 0
    while some := list(islice(examples, _EXAMPLES_AT_ONCE)):
        score = predictor.score(*(batch := scoring_batch(as_rows(some), seq_len)))
        nats, correct, count = nats + score.nats, correct + (score.correct or 0), count + len(some)
        targets += int((batch.targets >= 0).sum())
        if count % (4 * _EXAMPLES_AT_ONCE) == 0:
            show_progress(f"Scoring: {count:,} examples")
    accuracy = correct / targets if run.architecture.is_classifier else None
    return Evaluation(nats / targets, None, targets, model.head.record.round, accuracy=accuracy)


def _read(run: Run, keys: Mapping[str, object]) -> Iterator[Example]:
    architecture = run.architecture
    assert architecture.vision
    settings = reading_settings(run, {key: value for key, value in keys.items() if key.startswith("data.")})
    if split := next((source for source in settings.sources if file_set(source).other_images), None):
        raise SwarmError(f"{split} has several splits. Name the folder or the table to score, such as its test folder.")
    reader = ExampleReader(
        settings,
        partial(whole_image, edge=architecture.vision.edge),
        Classes(architecture.classes, is_closed=True),
        chat_examples(architecture, None if architecture.is_classifier else TextCodec(run.tokenizer), run.full_context),
    )
    yield from reader
    for warning in reader.warnings():
        log.warning("%s", warning)
