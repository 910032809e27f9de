import pytest

import swarm
from tests.commands import MICRO
from tests.web.serve.calling import CONTEXT, add_round, served


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    (folder / "text.txt").write_text("".join(f"The cat {n} sat on the mat, and the dog ran.\n" for n in range(2000)))
    settings = MICRO | {"train.seq_len": CONTEXT, "train.batch_tokens": CONTEXT}
    swarm.init(folder / "micro", data=folder / "text.txt", settings=settings)
    add_round(folder / "micro", seed=1)
    return folder / "micro"


@pytest.fixture(scope="package")
def client(store):
    with served(store) as client:
        yield client
