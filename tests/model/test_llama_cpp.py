"""GGUF exports of each family, in the real llama.cpp."""

import json
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import numpy as np
import pytest
import torch
from gguf import GGUFReader
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, GemmaTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

import swarm
from swarm.engines.choice import make_engine
from swarm.engines.protocol import Compute
from swarm.inference.generation import Generator
from swarm.inference.sampling import Sampling
from swarm.run.opening import run_at
from swarm.run.replica import Replica
from swarm.run.scoring import predictor_for
from tests import toy
from tests.commands import sentences, wait_for
from tests.model.test_pretrained import change_weights
from tests.native.builds import installed
from tests.pretrained import VOCAB_SIZE, save_relative
from tests.servers import free_port

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="fetches a build for Linux")]

PROMPT = sentences(5) + "Zoë's  12345 boats,\n\n\tand THEY'RE 山水 🙂"
SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
AS_RELEASED = {"qwen3": {"use_sliding_window": False, "layer_types": None}, "mistral": {"sliding_window": 200}}


@pytest.fixture(scope="module")
def server_program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama.cpp") / "env"
    create = [installed("micromamba", "micromamba, to fetch llama.cpp"), "create", "--yes", "--prefix", folder]
    subprocess.run([*create, "--override-channels", "--channel=conda-forge", "llama.cpp=*=cpu*"], check=True)
    return folder / "bin/llama-server"


@contextmanager
def serving(program, path):
    port = free_port()
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--parallel", "1"]
    command = [program, "--model", path, "--host", "127.0.0.1", "--port", str(port), "--threads", "1", *exact]
    with (
        subprocess.Popen(command) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):

        def is_up():
            assert server.poll() is None
            with suppress(httpx.TransportError):
                return http.get("/health").is_success

        try:
            wait_for(is_up)
            yield lambda route, **body: http.post(route, json=body).raise_for_status().json()
        finally:
            server.kill()


def trained(tokenizer, **options):
    tokenizer.train_from_iterator(
        [sentences(20) + "12345 they're" * 9], trainers.BpeTrainer(vocab_size=VOCAB_SIZE, **options)
    )
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


def tokenizer_of(family):
    """Made by Transformers' own class or pattern for the family."""
    names, alphabet = list(SPECIAL.values()), pre_tokenizers.ByteLevel.alphabet()
    if family == "gemma3":
        blank, bytes_ = GemmaTokenizer().backend_tokenizer, [f"<0x{byte:02X}>" for byte in range(256)]
        blank.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        return GemmaTokenizer(**trained(blank, special_tokens=names + bytes_), **SPECIAL, mask_token="<pad>")
    if family.startswith("qwen"):
        return Qwen2Tokenizer(
            **trained(Qwen2Tokenizer().backend_tokenizer, special_tokens=names, initial_alphabet=alphabet), **SPECIAL
        )
    llama3 = Tokenizer(models.BPE(ignore_merges=True))
    words = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
    llama3.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    llama3.decoder = decoders.ByteLevel()
    trained(llama3, special_tokens=names, initial_alphabet=alphabet)
    return PreTrainedTokenizerFast(tokenizer_object=llama3, **SPECIAL)


@pytest.mark.parametrize("family", ["llama3", "mistral", "qwen2", "qwen3", "gemma3"])
def test_llama_cpp_reads_and_writes_the_tokens_that_we_do(server_program, tmp_path, text_file, family):
    folder = save_relative(
        tmp_path / "base", family, **{"head_dim": 6, "tie_word_embeddings": False} | AS_RELEASED.get(family, {})
    )
    (tokenizer := tokenizer_of(family)).save_pretrained(folder)
    # The server refuses to answer with half a character, and the two need not agree on what ends a text.
    unwanted = [
        n for n in range(VOCAB_SIZE) if n < len(SPECIAL) or n >= len(tokenizer) or not tokenizer.decode(n).isascii()
    ]
    change_weights(folder, lambda tensors: tensors["lm_head.weight"].index_fill_(0, torch.tensor(unwanted), 0))
    swarm.init(tmp_path / "run", model=folder, data=text_file, settings={"model.lora_rank": 2, "train.seq_len": 32})
    replica = Replica(run_at(tmp_path / "run"))
    toy.send(replica, delta=np.random.default_rng(0).normal(0, 0.1, replica.run.layout.size).astype(np.float32))
    toy.merge(replica, score=lambda _: 1.0)
    generator = Generator(replica.run)
    prompt = generator.codec.encode(PROMPT)
    assert prompt == AutoTokenizer.from_pretrained(folder).encode(PROMPT)
    ours = list(generator.tokens(replica.head.weights, prompt, Sampling(max_tokens=30, temperature=0)))
    assert len(set(ours)) > 5
    with serving(server_program, swarm.export(tmp_path / "run", tmp_path / "out", format="gguf")) as post:
        assert post("/tokenize", content=PROMPT, add_special=True)["tokens"] == prompt
        theirs = post("/completion", prompt=prompt, n_predict=len(ours), temperature=0, return_tokens=True)
    assert theirs["tokens"] == ours


def train_repeatably(store, steps):
    """Add a round without a node, whose rounds and rates follow the clock and so give other weights each time."""
    replica = Replica(run := run_at(store))
    engine = make_engine(run.architecture, run.recipe.optimizer, 64, 4, compute=Compute(precision="fp32"))
    engine.set_weights(replica.head.weights)
    tokens = np.array(Generator(run).codec.encode(sentences(2000))[: steps * 4 * 65], np.int32)
    for rows in tokens.reshape(steps, 4, 65):
        loss = engine.step(rows[:, :-1].copy(), rows[:, 1:].copy(), run.recipe.train.lr)
    assert loss < 2  # so that the probabilities are far from even
    toy.send(replica, delta=engine.get_weights() - replica.head.weights)
    toy.merge(replica, score=lambda _: loss)


def test_llama_cpp_gives_our_probabilities_from_a_ternary_export(server_program, tmp_path, text_file):
    store, settings = tmp_path / "run", {"model.num_hidden_layers": 1, "train.batch_tokens": 256, "train.seq_len": 64}
    swarm.init(store, recipe="ternary", data=text_file, settings=settings)
    train_repeatably(store, steps=40)
    path = swarm.export(store, tmp_path / "out", format="gguf")
    assert {t.tensor_type.name for t in GGUFReader(path).tensors if t.name.endswith("_up.weight")} == {"TQ2_0"}
    replica = Replica(run_at(store))
    predictor, text = predictor_for(replica.run, 64), Generator(replica.run).codec.encode(sentences(2))
    predictor.set_weights(replica.head.weights)
    # llama.cpp rounds these products' inputs to 8 bits, and this text has near ties, so probabilities are compared.
    with serving(server_program, path) as post:
        for end in range(1, len(text)):
            ours = torch.tensor(predictor.next_logits(np.array(text[:end], np.int32), 0)).softmax(0)
            reply = post("/completion", prompt=text[:end], n_predict=1, temperature=0, n_probs=3, logit_bias=[[2, 99]])
            for each in reply["completion_probabilities"][0]["top_logprobs"]:
                assert np.exp(each["logprob"]) == pytest.approx(ours[each["id"]].item(), abs=0.01)
