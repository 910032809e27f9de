import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import pre_tokenizers

from swarm.corpus.tokenizer.codec import TextCodec, train_tokenizer
from swarm.corpus.tokenizer.pieces import cut_into_pieces
from swarm.corpus.tokenizer.spec import END_OF_TEXT_TOKEN, SPECIAL_TOKENS, TokenizerSpec
from tests.corpus.texts import awkward_text, chinese, english


@pytest.fixture(scope="module")
def oracle(tokenizer_json, tmp_path_factory):
    from transformers import AutoTokenizer

    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "tokenizer.json").write_bytes(tokenizer_json)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return AutoTokenizer.from_pretrained(folder)


@given(text=awkward_text)
@example(text=f"<|im_start|>the river<|im_end|> {END_OF_TEXT_TOKEN}")
def test_any_text_gets_the_ids_of_transformers_and_round_trips(codec, oracle, text):
    assert codec.encode(text) == oracle(text)["input_ids"]
    assert codec.decode(codec.encode(text)) == text


def test_the_smallest_vocabulary_is_the_bytes_and_the_special_tokens():
    codec = TextCodec(TokenizerSpec(train_tokenizer([english(100)], 259)))
    assert codec.size == 259
    assert [len(codec.encode(token)) for token in SPECIAL_TOKENS] == [1, 1, 1]
    assert len(codec.encode("the 龘")) == 7


def test_a_stream_holds_back_half_a_character(codec):
    step = codec.stream()
    assert [step(token) for token in codec.encode("龘!🙂")] == ["", "", "龘", "!", "", "", "", "🙂"]


@given(data=st.data())
def test_a_stream_of_any_tokens_gives_the_text_of_transformers_without_its_broken_characters(codec, oracle, data):
    # A model's vocabulary may be larger than its tokenizer's.
    ids = data.draw(st.lists(st.integers(0, codec.size + 20), max_size=40)) + codec.encode(".")
    assert "".join(map(codec.stream(), ids)) == oracle.decode(ids).replace("\ufffd", "")


@given(text=awkward_text)
def test_tokens_count_as_the_bytes_of_their_text_and_padding_as_none(codec, text):
    tokens = np.array([[*codec.encode(text), codec.end_of_text, -1]], np.int32)
    assert codec.count_bytes(tokens) == len(text.encode())


@settings(max_examples=500)
@given(text=awkward_text, length=st.integers(1, 6))
@example(text="we'll it's  a\n\nb!\x1c?", length=1)
def test_pieces_split_into_the_same_words_as_the_whole(text, length):
    def words(text):
        return [word for word, _ in pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(text)]

    assert [word for piece in cut_into_pieces([text], length) for word in words(piece)] == words(text)


@pytest.mark.parametrize("text", [english(3000).replace("\n", " "), chinese(9000)], ids=["one line", "chinese"])
@pytest.mark.parametrize("chunk", [1, 777, 100_000])
def test_long_text_is_cut_short_without_changing_its_tokens(codec, text, chunk):
    pieces = list(cut_into_pieces((text[i : i + chunk] for i in range(0, len(text), chunk)), 100, 500))
    assert max(map(len, pieces)) <= 100
    assert [token for piece in pieces for token in codec.encode(piece)] == codec.encode(text)


def test_a_word_with_no_safe_cut_is_cut_at_the_limit():
    assert [len(piece) for piece in cut_into_pieces(["a" * 700, "a" * 500], 100, 500)] == [500, 500, 200]
