"""Names on the hub: against a hub on the loopback that serves a tiny Wan, and against the real one."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import safetensors.torch
import torch

from harness_plugins.video import VideoData, VideoDiffusion
from tests.plugins.video import tiny
from tests.support import free_port, pipeline, target

pytestmark = pytest.mark.ranks

NAME, FIRST, SECOND = "someone/wan", "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """`server.revisions` maps commits to folders; the last one is `main`."""

    def do_GET(self):
        if NAME not in self.path:
            return self.send_error(404)
        self.server.requests.append(self.path)
        revision, _, file = (
            unquote(self.path)
            .split("?")[0]
            .split("/resolve/" if "/resolve/" in self.path else "/revision/")[1]
            .partition("/")
        )
        revision = list(self.server.revisions)[-1] if revision == "main" else revision
        root = self.server.revisions[revision]
        files = [{"rfilename": str(path.relative_to(root))} for path in root.rglob("*") if path.is_file()]
        body = (
            (root / file).read_bytes()
            if file
            else json.dumps({"id": NAME, "sha": revision, "siblings": files}).encode()
        )
        self.send_response(200)
        headers = {"X-Repo-Commit": revision, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        return self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.revisions, server.requests = {}, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def python(tmp_path, *arguments, **environment):
    """The hub's client reads its settings as it is imported, so each use needs a new process."""
    own = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf/hub"), "HF_HUB_DISABLE_XET": "1"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | own | environment, capture_output=True, text=True, check=False)


def test_a_run_keeps_its_revision_and_needs_no_network_once_the_cache_is_full(tmp_path, hub, wan21, clips):
    for revision, scale in ((FIRST, 1), (SECOND, 2)):
        folder = shutil.copytree(wan21, tmp_path / revision, ignore=shutil.ignore_patterns("transformer"))
        stock = tiny.stock_transformer().requires_grad_(False)
        stock.proj_out.weight *= scale
        stock.save_pretrained(folder / "transformer", max_shard_size="100KB")
    assert (tmp_path / FIRST / "transformer/diffusion_pytorch_model.safetensors.index.json").exists()
    model = target(VideoDiffusion, pretrained=NAME, block_frames=2, lora={"rank": 2, "targets": ["to_q"]})
    data = target(VideoData, root=str(clips), frames=13, min_frames=5, height=16, width=16)
    path = pipeline(tmp_path, model=model, data=data, plugins={"video": {"merge_lora": True}}, trainer={"max_steps": 1})

    def harness(*arguments, **environment):
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        result = python(tmp_path, "-m", "harness", *arguments, **endpoint | environment)
        assert result.returncode == 0, result.stderr

    hub.revisions[FIRST] = tmp_path / FIRST
    harness("run", path)
    assert json.loads((tmp_path / "run/hub-someone--wan.json").read_text())["revision"] == FIRST
    assert {each for each in hub.requests if "/main" in each} == {f"/{NAME}/resolve/main/vae/config.json"}
    assert sum("/revision/" in each for each in hub.requests) == 1

    hub.revisions[SECOND], hub.requests[:] = tmp_path / SECOND, []
    harness("run", path, "trainer.max_steps=2")
    harness("export", tmp_path / "run", tmp_path / "out")
    harness("run", path, f"output_dir={tmp_path / 'offline'}", HF_HUB_OFFLINE="1")
    assert hub.requests == []
    exported = safetensors.torch.load_file(tmp_path / "out/diffusion_pytorch_model.safetensors")
    assert torch.equal(exported["proj_out.weight"], tiny.stock_transformer().proj_out.weight)


REAL = """
from transformers import AutoModel, AutoTokenizer
from harness_plugins.video.wan import hub

snapshot = hub.resolve("google-t5/t5-small", "config.json")
snapshot.fetch_folder(".")
folder = snapshot.fetch("config.json")
tokens = AutoTokenizer.from_pretrained(folder)("a red wave", return_tensors="pt")
print(snapshot.revision, AutoModel.from_pretrained(folder).encoder(**tokens).last_hidden_state.sum().item())
"""


@pytest.mark.skipif("HARNESS_TEST_HUB" not in os.environ, reason="downloads 240 MB; set HARNESS_TEST_HUB=1")
def test_a_small_model_of_the_real_hub_loads_again_without_it(tmp_path):
    online = python(tmp_path, "-c", REAL, HARNESS_RUN_FOLDER=str(tmp_path))
    assert online.returncode == 0, online.stderr
    unreachable = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    assert python(tmp_path, "-c", REAL, HARNESS_RUN_FOLDER=str(tmp_path), **unreachable).stdout == online.stdout
    assert python(tmp_path, "-c", REAL, **unreachable).stdout == online.stdout
