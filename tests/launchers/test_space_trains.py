"""What `swarm launch space` uploads, built and started as a ZeroGPU Space is."""

import os
import subprocess
import sys
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import SpaceCard

import swarm
from tests.servers import free_port

PATIENCE = 180


class DeviceApi(BaseHTTPRequestHandler):
    """ZeroGPU ends a Space whose `spaces` package does not report here."""

    def do_POST(self):
        self.server.reports.append(self.path)
        self.send_response(200)
        self.end_headers()


@pytest.fixture
def device_api():
    with HTTPServer(("127.0.0.1", 0), DeviceApi) as server:
        server.reports = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def build(repo, folder):
    """Returns the command that starts the app."""
    for path, file in repo.files.items():
        (folder / "app" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "app" / path).write_bytes(repo.content_of(file))
    header = SpaceCard.load(folder / "app/README.md").data
    python = folder / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    # Only the GPU button needs these two, which would bring gigabytes of CUDA.
    lines = (folder / "app/requirements.txt").read_text().splitlines(keepends=True)
    (folder / "wanted.txt").write_text(
        "".join(line for line in lines if not line.startswith(("torch", "transformers")))
    )
    # The Hub adds this Gradio, whose extras bring limits of their own.
    wanted = ["-r", folder / "wanted.txt", f"gradio[oauth,mcp]=={header.sdk_version}"]
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile", *wanted], check=True
    )
    return [python, header.app_file]


@pytest.mark.slow
def test_the_uploaded_files_join_the_run_and_train(hub, new_run, device_api, tmp_path):
    store = new_run(hub.address)
    (launched,) = swarm.launch("space", store, hardware="zero-a10g", workers=1)
    repo = hub.repo(launched.name, "space")
    start = build(repo, tmp_path)
    port = free_port()
    # Without SYSTEM=spaces, on which Gradio would open its code-reloading port to the whole network.
    platform = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "HF_ENDPOINT": hub.url,
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "GRADIO_ANALYTICS_ENABLED": "False",
        "GRADIO_SERVER_NAME": "127.0.0.1",
        "GRADIO_SERVER_PORT": str(port),
        "SPACE_ID": launched.name,
        "SPACES_ZERO_GPU": "true",
        "SPACES_ZERO_DEVICE_API_URL": f"http://127.0.0.1:{device_api.server_port}",
    }
    environment, log = platform | repo.space.variables | repo.space.secrets, tmp_path / "log.txt"
    with (
        log.open("wb") as output,
        subprocess.Popen(start, cwd=tmp_path / "app", env=environment, stdout=output, stderr=output) as space,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            while (status := swarm.status(store)).round < 2:
                assert space.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(1)
            with urllib.request.urlopen(f"http://127.0.0.1:{port}", timeout=PATIENCE) as page:
                assert b"swarmtrain" in page.read()
            space.terminate()
            assert space.wait(PATIENCE) == 0
        finally:
            space.kill()
    assert [node.name for node in status.nodes] == [launched.name]
    assert status.val_loss < status.rounds[0].val_loss - 0.5
    assert device_api.reports == ["/startup-report"]
    assert hub.token not in log.read_text()
