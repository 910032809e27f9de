import numpy as np
import pytest
import torch
from transformers import TopPLogitsWarper

from swarm.inference.sampling import Sampling, sample


@pytest.mark.parametrize(("spread", "top_p"), [(3, 0.5), (3, 0.95), (0.1, 0.3), (1, 1.0), (3, 1e-9)])
def test_tokens_are_drawn_as_transformers_top_p_weighs_them(spread, top_p):
    random = np.random.default_rng(0)
    logits = spread * random.standard_normal(40, dtype=np.float32)
    expected = TopPLogitsWarper(top_p)(None, torch.from_numpy(logits)[None] / 0.7)[0].softmax(0).numpy()
    drawn = np.bincount([sample(logits, Sampling(1, 0.7, top_p), random) for _ in range(3000)], minlength=40) / 3000
    assert not drawn[expected == 0].any()
    assert drawn[expected > 0.005].all()
    np.testing.assert_allclose(drawn, expected, atol=0.03)
