"""Classifiers, checked against Transformers and PEFT."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification, pipeline

import swarm
from swarm.corpus.batches import scoring_batch
from swarm.engines.choice import make_engine
from swarm.engines.protocol import Compute, Interrupted
from swarm.run.base import frozen_weights
from swarm.run.opening import open_replica, run_at
from swarm.run.scoring import held_out_rows
from tests.images.samples import CLASSIFIERS, SHAPES, save_classifier, save_photos
from tests.web.serve.calling import add_round


def their_scores(model, processor, photos):
    files = sorted(photos.rglob("*.png"))
    labels = torch.tensor([SHAPES.index(file.parent.name) for file in files])
    with torch.no_grad():
        output = model.eval()(**processor([Image.open(file) for file in files], return_tensors="pt"), labels=labels)
    return float(output.loss), float((output.logits.argmax(1) == labels).double().mean())


def engine_for(store):
    replica = open_replica(store)
    run = replica.run
    compute = Compute(precision="fp32")  # as the reference is. A CPU with fast bf16 would choose that.
    engine = make_engine(run.architecture, run.recipe.optimizer, 8, 6, frozen=frozen_weights(run), compute=compute)
    engine.set_weights(replica.head.weights)
    return engine, scoring_batch(held_out_rows(run), 8), run


def test_a_run_learns_its_classes_and_says_so_everywhere(classifier_run, photos, cli, tmp_path):
    status = swarm.status(classifier_run)
    assert (status.task, status.classes, status.val_bits_per_byte) == ("image-classification", [*SHAPES], None)
    assert status.finished and status.tokens == 16 * status.steps
    assert status.rounds[0].val_accuracy < 0.7 and status.val_accuracy == status.rounds[-1].val_accuracy == 1
    assert "of 960 examples" in (shown := cli.run("status", classifier_run)) and "accuracy 100.0% on 3 classes" in shown
    assert "and accuracy 100.0%" in (classifier_run / "README.md").read_text()
    result = swarm.evaluate(classifier_run, save_photos(tmp_path, 5, first=50))
    assert (result.accuracy, result.tokens, result.bits_per_byte) == (1, 15, None)
    theirs = pipeline("image-classification", model=str(classifier_run))(str(image := photos / "dots/dots3.png"))
    assert theirs[0]["label"] == "dots"
    assert swarm.generate(classifier_run, image=image) == "\n".join(f"{x['label']}: {x['score']:.1%}" for x in theirs)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_exports_score_in_transformers_and_peft_as_they_do_here(kind, rank, photos, tmp_path):
    base, store = save_classifier(tmp_path / "base", kind, backbone=bool(rank)), tmp_path / "run"
    swarm.init(store, model=base, data=photos, settings={"model.lora_rank": rank})
    if rank:
        add_round(store, seed=1, spread=0.05)  # with more, rounding alone moves a deep network's loss by 1%
    ours, folder = swarm.evaluate(store, photos), swarm.export(store, tmp_path / "out")
    model, report = AutoModelForImageClassification.from_pretrained(folder, output_loading_info=True)
    processor = AutoImageProcessor.from_pretrained(folder)
    assert not any(report.values()), report
    assert their_scores(model, processor, photos) == pytest.approx((ours.loss, ours.accuracy), rel=2e-3)
    if rank and kind != "mobilenet_v2":  # whose padding reads a stride that PEFT's layers do not have
        adapter = swarm.export(store, tmp_path / "adapter", format="peft")
        model = AutoModelForImageClassification.from_pretrained(
            base, id2label=json.loads((adapter / "labels.json").read_text())
        )
        scores = their_scores(PeftModel.from_pretrained(model, adapter), processor, photos)
        assert scores == pytest.approx((ours.loss, ours.accuracy), rel=2e-3)


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_steps_are_those_of_torchs_own_adamw(kind, photos, tmp_path):
    from swarm.model.pixels import decode_image

    swarm.init(tmp_path / "run", model=save_classifier(tmp_path / "base", kind), data=photos)
    engine, batch, run = engine_for(tmp_path / "run")
    model = AutoModelForImageClassification.from_pretrained(tmp_path / "run").train()
    images = [decode_image(example.images[0]) for example in batch.inputs]
    inputs = AutoImageProcessor.from_pretrained(tmp_path / "run")(images, return_tensors="pt")
    groups = [{"params": model.base_model.parameters()}, {"params": model.classifier.parameters(), "lr": 1e-2}]
    optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.95), weight_decay=0)
    for _ in range(4):
        loss = model(**inputs, labels=torch.from_numpy(batch.targets[:, 0]).long()).loss
        assert engine.step(*batch, 1e-3) == pytest.approx(loss.item(), rel=1e-3)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    ours = run.layout.split(engine.get_weights())
    statistics = {name: value for name, value in model.state_dict().items() if ".running_" in name}
    assert bool(statistics) == (kind == "resnet")
    for name, value in statistics.items():
        np.testing.assert_allclose(ours[name], value, atol=1e-4)

    before = engine.get_weights()
    engine.interrupt()
    with pytest.raises(Interrupted):
        engine.step(*batch, 1e-3)
    assert np.array_equal(engine.get_weights(), before)


def test_a_head_is_kept_only_for_the_same_classes(classifier_run, photos, tmp_path):
    assert swarm.init(tmp_path / "same", model=classifier_run, data=photos).val_accuracy == 1
    renamed = shutil.copytree(photos, tmp_path / "photos")
    (renamed / "dots").rename(renamed / "spots")
    status = swarm.init(tmp_path / "other", model=swarm.export(classifier_run, tmp_path / "out"), data=renamed)
    assert status.classes == ["across", "spots", "upright"] and status.val_loss == pytest.approx(np.log(3), abs=0.4)
    with pytest.raises(swarm.SwarmError, match="class 'spots', but the model's are 'across', 'dots' and 'upright'"):
        swarm.evaluate(classifier_run, renamed)


def test_what_a_classifier_cannot_do_is_refused(classifier_run, trained, photos, tmp_path):
    image, backbone = photos / "dots/dots0.png", save_classifier(tmp_path / "backbone", backbone=True)
    for call, cause in [
        (lambda: swarm.generate(classifier_run, "Once"), "--image"),
        (lambda: swarm.generate(classifier_run, image=tmp_path / "none.png"), "no such file"),
        (lambda: swarm.generate(trained, "Once", image=image), "reads only text"),
        (lambda: swarm.generate(backbone, image=image), "no head"),
        (lambda: swarm.export(classifier_run, tmp_path / "out", format="gguf"), "GGUF"),
        (lambda: swarm.init(tmp_path / "a", model=backbone, data=photos, settings={"model.image_size": 64}), "size"),
    ]:
        with pytest.raises(swarm.SwarmError, match=cause):
            call()


def test_images_can_be_added_and_a_damaged_shard_is_made_again(resnet, photos, tmp_path):
    swarm.init(store := tmp_path / "run", model=resnet, data=photos)
    shard = store / "data" / run_at(store).info.shards[0].filename
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-9])
    swarm.init(store, data=photos)
    assert shard.read_bytes() == whole
    swarm.add(store, save_photos(tmp_path / "more", 10, ["dots"], first=30))
    assert [source.size for source in swarm.status(store).sources] == [54, 9]
