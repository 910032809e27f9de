"""Images and their labels, as people keep them."""

import json
import shutil
import struct
import tracemalloc
import zlib
from collections import Counter

import numpy as np
import pyarrow
import pytest
from PIL import Image, ImageFile
from pyarrow import feather, parquet

import swarm
from swarm.corpus.batches import rows_of
from swarm.corpus.documents import IMAGE
from swarm.corpus.images import prepare
from swarm.corpus.images.sources import ImageSources
from swarm.model.pixels import UnusableImage, decode_image, stored_image
from swarm.recipe.schema import DataSettings
from swarm.run.opening import run_at
from tests.images.samples import SHAPES, answer, as_bytes, data_url, picture, question, save_lines, save_photos

ORIENTATION, CAMERA = 0x0112, 0x0110
EXPECTED = {(shape, picture(shape, seed).tobytes()) for shape in SHAPES for seed in range(2)}


def labelled(*sources, **settings):
    found = ImageSources(DataSettings(sources=tuple(map(str, sources)), **settings), wants_chats=False)
    return {(each.label, decode_image(each.images[0]()).tobytes()) for each in found}


def chats_in(path):
    found = ImageSources(DataSettings(sources=(str(path),)), wants_chats=True)
    chats = [
        ([m.content.replace(IMAGE, "#") for m in each.chat.messages], [r() for r in each.images]) for each in found
    ]
    return chats, found.tally


def stored_examples(store):
    run = run_at(store)
    return [[*rows_of(shard, run.read_shard(shard))] for shard in (run.info.held_out, *run.info.shards)]


def huge_png():
    """A header that promises 10,000 by 9,000 pixels."""
    content = bytearray(as_bytes(Image.new("1", (8, 8))))
    content[16:24] = struct.pack(">II", 10_000, 9_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.fixture
def few(tmp_path):
    return save_photos(tmp_path / "few", 2)


def test_every_way_to_save_a_picture_shows_the_same():
    plain = Image.new("L", (48, 32), 255)
    plain.paste(64, (0, 0, 16, 16))
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    clear = Image.new("RGBA", plain.size, (0, 0, 0, 0))
    clear.paste((64, 64, 64, 255), (0, 0, 16, 16))
    forms = {
        "grey": as_bytes(plain),
        "16 bits": as_bytes(Image.fromarray(np.asarray(plain, np.uint16) * 257)),
        "cmyk": as_bytes(plain.convert("CMYK"), "JPEG", quality=98),
        "transparent": as_bytes(clear),
        "grey and transparent": as_bytes(clear.convert("LA")),
        "palette": as_bytes(clear.quantize()),
        "webp": as_bytes(clear, "WEBP", lossless=True),
        **{
            form: as_bytes(plain.rotate(90, expand=True), form, exif=exif, quality=98)
            for form in ("JPEG", "PNG", "WEBP")
        },
    }
    for name, content in forms.items():
        shown = np.asarray(decode_image(stored_image(content, 32)), float)
        assert shown.shape == (32, 48, 3) and np.abs(shown - np.asarray(plain)[..., None]).mean() < 2, name


def test_a_stored_photo_is_scaled_down_and_loses_what_the_camera_noted():
    exif = Image.Exif()
    exif[CAMERA] = "Quixby 9"
    stored = stored_image(as_bytes(picture("dots", size=(2000, 1500)), "JPEG", exif=exif, comment="Quixby"), 224)
    assert decode_image(stored).size == (448, 336) and b"Quixby" not in stored


def test_too_many_pixels_are_refused_before_they_are_decoded(monkeypatch):
    content = huge_png()
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(UnusableImage, match="10,000 by 9,000, which is over the limit of 80,000,000 pixels"):
        decode_image(content)


def test_folders_give_the_same_classes_however_they_are_nested_or_named(few, tmp_path):
    assert labelled(few) == labelled(*few.iterdir()) == labelled(few / "*/*.png") == EXPECTED
    shutil.copytree(few, tmp_path / "set/unpacked/Train")
    save_photos(tmp_path / "set/unpacked/test", 1, first=9)
    (tmp_path / "set/unpacked/Train/dots/2019").mkdir()
    (tmp_path / "set/unpacked/Train/dots/dots0.png").rename(tmp_path / "set/unpacked/Train/dots/2019/test.PNG")
    (tmp_path / "set/unpacked/Train/dots/._dots1.png").write_bytes(b"left by a Mac")
    (tmp_path / "set/notes.csv").write_text("who,when\nme,today\n")
    assert labelled(tmp_path / "set") == EXPECTED
    (few / "dots").rename(few / "train")  # the vehicle
    assert {label for label, _ in labelled(few)} == {"across", "train", "upright"}


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file_name,label", "{shape}/{shape}{seed}.png,{shape}"),
        ("My pictures\n\nClass;File Name;Note", " {shape} ;{shape}\\{shape}{seed}.png;fine\n"),
        ("image_id\tkind", "{shape}{seed}\t{shape}"),
        (",shot,kind", "{seed},{shape}{seed}.PNG,{shape}"),
    ],
)
def test_a_table_names_files_and_their_classes(few, header, row):
    rows = [row.format(shape=shape, seed=seed) for shape in SHAPES for seed in range(2)]
    (few / "list.csv").write_text("\n".join([header, *rows]), encoding="utf-8-sig")
    picture("dots", 7).save(few / "dots/unlisted.png")
    assert labelled(few / "list.csv") == labelled(few) == EXPECTED


def test_a_table_with_two_likely_label_columns_asks_which(few):
    table = save_lines(few / "metadata.jsonl", [{"file": "dots/dots0.png", "shape": "dots", "colour": "grey"}])
    with pytest.raises(swarm.SwarmError, match=r"data\.label_column to 'shape' or 'colour'"):
        labelled(table)
    assert [label for label, _ in labelled(table, label_column="Colour")] == ["grey"]


def test_what_the_datasets_library_saves_is_read_with_its_class_names(few, tmp_path, hub):
    from datasets import ClassLabel, Dataset, DatasetDict, Features
    from datasets import Image as ImageColumn
    from huggingface_hub import HfApi

    files = sorted(few.rglob("*.png"))
    columns = {"img": [{"bytes": file.read_bytes()} for file in files], "label": [file.parent.name for file in files]}
    train = Dataset.from_dict(columns, Features(img=ImageColumn(), label=ClassLabel(names=SHAPES[::-1])))
    other = train.map(lambda _: {"label": 0})
    train.to_parquet(tmp_path / "set/data/train-00000-of-00001.parquet")
    other.to_parquet(tmp_path / "set/data/test-00000-of-00001.parquet")
    DatasetDict(train=train, test=other).save_to_disk(tmp_path / "saved")
    for name, folder in (("me/parquet", tmp_path / "set"), ("me/folders", few)):
        HfApi().create_repo(name, repo_type="dataset")
        HfApi().upload_folder(repo_id=name, repo_type="dataset", folder_path=folder)
    for source in (tmp_path / "set", tmp_path / "saved", "hf://datasets/me/parquet", "hf://datasets/me/folders"):
        assert labelled(source) == EXPECTED, source


def test_unreadable_images_are_left_out_and_counted(few, resnet, tmp_path, caplog):
    (few / "dots/cut.JPG").write_bytes(as_bytes(picture("dots", size=(300, 300)), "JPEG")[:900])
    (few / "dots/empty.webp").touch()
    (few / "across/huge.png").write_bytes(huge_png())
    picture("dots").save(few / "loose.png")
    save_photos(tmp_path / "more", 2, ["dots"], first=5).joinpath("dots").rename(few / "DOTS")
    preview = swarm.preview_data(few)
    assert (preview.images, preview.classes) == (8, {"across": 2, "DOTS": 4, "upright": 2})
    assert swarm.init(tmp_path / "run", model=resnet, data=few).classes == ["across", "DOTS", "upright"]
    assert "4 example(s) that cannot be used were left out" in caplog.text
    assert sum(map(len, stored_examples(tmp_path / "run"))) == 8


def test_data_that_cannot_make_a_classifier_is_refused_with_its_cause(few, resnet, text_file, tmp_path):
    (tmp_path / "list.csv").write_text("file,label\nx.png,a\nhttp://127.0.0.1:9/y.png,b\n")
    cases = {few / "dots": "only 'dots'", text_file: "no examples", tmp_path / "list.csv": "'x.png' is not there"}
    for data, cause in (cases | {None: "learns from images"}).items():
        with pytest.raises(swarm.SwarmError, match=cause):
            swarm.init(tmp_path / "run", model=resnet, data=data)
    with pytest.raises(swarm.SwarmError, match="name an image model"):
        swarm.init(tmp_path / "run", data=few)
    with pytest.raises(swarm.SwarmError, match=r"model\.base_bits does not go with"):
        swarm.init(tmp_path / "run", model=resnet, data=few, settings={"model.lora_rank": 2, "model.base_bits": 4})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("suffix", [".parquet", ".feather"])
def test_a_table_that_unpacks_to_a_huge_size_is_refused_before_it_is_unpacked(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("swarm.corpus.readers.file.MAX_RECORD_CHARACTERS", 100_000)
    images = [{"bytes": bytes(8_000_000), "path": None}, *[{"bytes": as_bytes(picture("dots", 0)), "path": None}] * 99]
    table, path = pyarrow.table({"image": images, "label": ["dots"] * 100}), tmp_path / f"train{suffix}"
    (parquet.write_table if suffix == ".parquet" else feather.write_feather)(table, path, compression="zstd")
    with pytest.raises(swarm.SwarmError, match="at once, which is over the limit of 400,000"):
        labelled(path)


def test_shards_mix_the_classes_keep_copies_together_and_need_little_memory(resnet, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_BYTES", 100_000)
    photos = save_photos(tmp_path / "photos", 100)
    for file in [*photos.rglob("*.png")]:
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    peaks, real = [], prepare.prepare_images

    def measured(*arguments, **options):
        tracemalloc.start()
        try:
            return real(*arguments, **options)
        finally:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    monkeypatch.setattr("swarm.run.setup.image_start.prepare_images", measured)
    swarm.preview_data(photos / "dots")  # loads what Pillow imports late
    swarm.init(tmp_path / "run", model=resnet, data=photos)
    held_out, *shards = stored_examples(tmp_path / "run")
    assert len(held_out) == 60 and len(shards) > 10
    assert all(len(Counter(int(each.targets[0]) for each in shard)) == 3 for shard in shards[:-1])
    assert not {each.images[0] for each in held_out} & {each.images[0] for shard in shards for each in shard}
    assert peaks[0] < sum(len(each.images[0]) for shard in shards for each in shard)


def test_each_form_of_an_image_chat_reads_the_same(few):
    file, asked = "dots/dots0.png", "What is it?"
    turns = [{"from": "human", "value": f"<image>\n{asked}"}, {"from": "gpt", "value": "It is dots."}]
    records = [
        {"messages": [question({"type": "image_url", "image_url": {"url": url}}), answer("dots")]}
        for url in (file, data_url(picture("dots")))
    ] + [
        {"messages": [question({"type": "image"}), answer("dots")], "images": [file]},
        {"messages": [question({"type": "image", "path": file}), answer("dots")]},
        {"conversations": turns, "image": file},
        {"Conversations": json.dumps(turns), "Images": json.dumps([file])},
        {"instruction": f"<image>{asked}", "output": "It is dots.", "images": [file]},
        {"question": asked, "answer": "It is dots.", "image": file},
        {"question": asked, "answer": "It is dots.", "image": f"file://{few / file}"},
        {"question": asked, "answer": "It is dots.", "image": shutil.copy(few / file, few / "[1] a.png").name},
        {"texts": [{"user": asked, "assistant": "It is dots.", "source": "here"}], "images": [file]},
        {"messages": [question({"type": "image", "base64": data_url(picture("dots")).split(",")[1]}), answer("dots")]},
    ]
    chats, tally = chats_in(save_lines(few / "chats.jsonl", records))
    assert chats == [([f"#{asked}", "It is dots."], [(few / file).read_bytes()])] * len(records), tally


def test_images_keep_their_order_and_a_chat_with_too_few_is_left_out(few):
    files = ["dots/dots0.png", "across/across0.png"]
    turns = [{"role": "user", "content": "Is <image> like <image>?"}, {"role": "assistant", "content": "No."}]
    records = [{"messages": turns, "images": files}, {"messages": turns, "images": files[:1]}, {"messages": turns}]
    chats, tally = chats_in(save_lines(few / "chats.jsonl", [*records, {"messages": turns, "images": []}]))
    assert chats == [
        (["Is # like #?", "No."], [(few / file).read_bytes() for file in files]),
        (["Is <image> like <image>?", "No."], []),
    ]
    assert "line 2: it has 1 image(s) for 2 place(s)" in tally.first_unusable
