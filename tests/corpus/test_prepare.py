import errno
import os
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from swarm.corpus import prepare, splitting, tokenizing
from swarm.corpus.prepare import prepare_corpus, stream_tokens
from swarm.corpus.shards import Shard, decode_shard
from swarm.corpus.splitting import fewest_tokens, split_positions
from swarm.corpus.survey import survey_documents
from swarm.corpus.tokenizer.codec import TextCodec
from swarm.corpus.tokenizer.spec import END_OF_TEXT_TOKEN
from swarm.errors import SwarmError
from swarm.recipe.schema import DataSettings
from tests.corpus.texts import chinese, english


def save(folder, texts):
    folder.mkdir(parents=True, exist_ok=True)
    for number, text in enumerate(texts):
        (folder / f"{number}.txt").write_text(text, encoding="utf-8")
    return DataSettings(sources=[str(folder)])


def build(root, texts, **changes):
    options = {"vocab_size": 400, "seq_len": 32, "seed": 0, "progress": lambda line: None}
    return prepare_corpus(save(root / "text", texts), folder=root / "shards", **options | changes)


def load(root, shard):
    return decode_shard(shard, (root / "shards" / shard.filename).read_bytes())


def test_every_token_of_every_document_lands_in_exactly_one_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "SHARD_TOKENS", 20_000)
    texts, lines = [english(40_000), chinese(40_000), "short"], []
    corpus = build(tmp_path, texts, progress=lines.append)
    codec = TextCodec(corpus.tokenizer)
    shards = [*corpus.shards, corpus.held_out]
    assert len(corpus.shards) > 2
    assert Counter(np.concatenate([load(tmp_path, shard) for shard in shards]).tolist()) == Counter(
        codec.encode("".join(text + END_OF_TEXT_TOKEN for text in texts))
    )
    assert (corpus.documents, corpus.text_bytes) == (3, len("".join(texts).encode()))
    assert {path.name for path in (tmp_path / "shards").iterdir()} == {shard.filename for shard in shards}
    assert "Tokenizing: 100%" in lines
    assert len(lines) == len(set(lines))


def test_the_same_text_and_seed_give_the_same_corpus(tmp_path):
    texts = [english(20_000), chinese(5000)]
    first = build(tmp_path / "a", texts)
    assert build(tmp_path / "b", texts) == first
    assert build(tmp_path / "c", texts, seed=1).held_out != first.held_out


@given(extra=st.integers(0, 50) | st.integers(0, 30_000_000), seq_len=st.integers(1, 4096), seed=st.integers(0, 99))
@example(extra=0, seq_len=1, seed=0)
def test_a_split_uses_each_position_once_and_leaves_a_window_on_each_side(extra, seq_len, seed):
    tokens = fewest_tokens(seq_len) + extra
    split = split_positions(tokens, seq_len, seed)
    spans = np.concatenate([split.held_out, *split.shards])
    starts, ends = spans[spans[:, 0].argsort()].T
    assert [*starts, tokens] == [0, *ends]
    assert all(seq_len < np.diff(shard).sum() < 8_500_000 for shard in split.shards)
    assert seq_len < np.diff(split.held_out).sum() <= max(seq_len, min(0.02 * tokens, 2**18)) + 1


@pytest.mark.parametrize(("tokens", "held_out"), [(1_000_000, 20_000), (50_000_000, 2**18)])
def test_each_shard_draws_evenly_on_the_whole_corpus(tokens, held_out):
    split = split_positions(tokens, 128, seed=0)
    assert np.diff(split.held_out).sum() == pytest.approx(held_out, rel=0.05)
    for spans in split.held_out, *split.shards:
        quarters, _ = np.histogram(spans[:, 0], 4, (0, tokens), weights=np.diff(spans)[:, 0])
        assert quarters / quarters.sum() == pytest.approx([0.25] * 4, abs=0.05)


def test_the_tokenizer_sample_is_bounded_and_from_all_over():
    documents = [[f"{letter} " * 250_000] for letter in "abcd"]
    sample = survey_documents(documents, sample_bytes=400_000, seed=0, on_bytes=lambda done: None).sample
    assert 380_000 < len("".join(sample)) <= 400_000
    assert all(35_000 < "".join(sample).count(letter) < 65_000 for letter in "abcd")


def test_memory_does_not_grow_with_the_length_of_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "SAMPLE_BYTES", 50_000)
    monkeypatch.setattr(tokenizing, "ENCODE_CHARACTERS", 20_000)
    monkeypatch.setattr(splitting, "SHARD_TOKENS", 20_000)
    peaks = []
    for repeats in 3, 24:
        save(tmp_path / "text", [english(20_000).replace("\n", " ") * repeats])
        tracemalloc.start()
        build(tmp_path, [])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 400_000  # the line grew by 2.4 MB


def test_the_name_of_a_special_token_in_a_document_stays_text(tmp_path, codec):
    texts = [f"before {END_OF_TEXT_TOKEN} after <|im_start|>", english(5000)]
    tokens = np.concatenate(list(stream_tokens(save(tmp_path, texts), codec=codec, seq_len=32)))
    assert codec.decode(tokens) == "".join(text + END_OF_TEXT_TOKEN for text in texts)
    assert np.count_nonzero(tokens == codec.end_of_text) == 2


def test_too_little_text_says_how_much_there_is_and_how_much_is_needed(tmp_path):
    with pytest.raises(SwarmError, match=r"64 bytes of text make 65 tokens.*at least 66\. Add more text"):
        build(tmp_path, ["x" * 64], vocab_size=259)
    assert not list((tmp_path / "shards").iterdir())
    assert build(tmp_path, ["x" * 65], vocab_size=259).held_out.tokens == 33


def test_a_folder_with_no_text_says_what_was_passed_over(tmp_path):
    with pytest.raises(SwarmError, match=r"no text in .*0\.txt \(it is empty\)"):
        build(tmp_path, [""])


def test_a_vocabulary_too_small_for_the_bytes_is_refused(tmp_path):
    with pytest.raises(SwarmError, match="259 or more"):
        build(tmp_path, [english(1000)], vocab_size=258)


def test_a_disk_that_fills_up_is_explained_and_leaves_no_half_shard(tmp_path, monkeypatch):
    def fill_up(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(SwarmError, match="the disk is full"):
        build(tmp_path, [english(1000)])
    assert not list((tmp_path / "shards").iterdir())


def test_too_little_disk_space_is_refused_before_tokenizing(tmp_path, monkeypatch):
    usage, lines = prepare.shutil.disk_usage(tmp_path), []
    monkeypatch.setattr(prepare.shutil, "disk_usage", lambda folder: usage._replace(free=1000))
    with pytest.raises(SwarmError, match=r"needs about .* Free some space"):
        build(tmp_path, [english(5000)], progress=lines.append)
    assert not any(line.startswith("Tokenizing") for line in lines)


def test_a_damaged_shard_and_a_hash_that_is_a_path_are_refused(tmp_path):
    shard = build(tmp_path, [english(1000)]).held_out
    with pytest.raises(SwarmError, match="damaged"):
        decode_shard(shard, bytes(2 * shard.tokens))
    with pytest.raises(ValueError, match="not a SHA-256"):
        Shard("../notes", 1, "uint16")
