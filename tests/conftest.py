import os

import pytest
from hypothesis import settings

pytest_plugins = ["tests.servers", "tests.commands"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def swarm_home(tmp_path_factory):
    """Keeps tests out of the user's own folders and settings. One for the session, so that the core compiles once."""
    home = tmp_path_factory.mktemp("home")
    os.environ["SWARM_HOME"] = str(home)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the same tests on a machine with a GPU
    for name in ("SWARM_NOTIFY", "SWARM_API_KEY", "SWARM_ADMIN_KEY"):
        os.environ.pop(name, None)
    return home
