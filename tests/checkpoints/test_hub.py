"""Models by their ids, through huggingface_hub and a Hub on this machine."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy

from numbafp4.checkpoints.hub import local_path
from tests.cli.test_checkpoint_commands import run

COMMIT = "1" * 40
SHARDS = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
INDEX = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))})
READ = {"config.json", "model.safetensors.index.json", *SHARDS}
EXTRAS = {"tokenizer.json", "1_Pooling/config.json", "2_Dense/pytorch_model.bin", "mtp.safetensors"}
COPIES = {"pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "original/model.safetensors"}
REPOSITORIES = {
    "me/sharded": READ | EXTRAS | COPIES,
    "me/several": {"q4[k].gguf", "q8.gguf", "vae/config.json", "vae/a.safetensors"},
    "me/pickled": {"config.json", "pytorch_model.bin"},
    "me/small": {"model.safetensors"},
}


def content(name):
    if name == "model.safetensors":
        return safetensors.numpy.save({"proj.weight": np.ones((4, 32), np.float32)})
    return (INDEX if name.endswith("index.json") else name).encode()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlparse(self.path).path).removeprefix("/api/models").split("/")[1:]
        repository, action, name = "/".join(parts[:2]), parts[2:3], "/".join(parts[4:])
        files, headers = REPOSITORIES.get(repository), {"X-Repo-Commit": COMMIT}
        if files is None:
            status, body = 404, ""
            headers["X-Error-Code"] = "GatedRepo" if repository == "me/gated" else "RepoNotFound"
        elif action == ["resolve"]:
            status, body = 200, content(name)
            headers["ETag"] = hashlib.sha1(body).hexdigest()
        elif action == ["tree"]:
            sizes = {file: len(content(file)) for file in files}
            tree = [{"type": "file", "path": file, "size": n, "oid": COMMIT} for file, n in sizes.items()]
            status, body = 200, json.dumps(tree)
        else:
            siblings = [{"rfilename": file} for file in files]
            status, body = 200, json.dumps({"id": repository, "sha": COMMIT, "siblings": siblings})
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body if isinstance(body, bytes) else body.encode())

    do_HEAD = do_GET


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.chdir(tmp_path)
        yield
        server.shutdown()


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_only_what_is_needed_is_downloaded():
    assert files_in(local_path("me/sharded")) == READ
    assert files_in(local_path("me/sharded", whole=True)) == READ | EXTRAS


@pytest.mark.parametrize("command", ["inspect", "compare", "demo"])
def test_the_commands_take_an_id(command):
    options = ["--tokens", 1, "--device", "cpu"] * (command == "demo")
    output = " ".join(run(command, "me/small", *options).split())
    assert ("from me/small, starting with proj.weight" if options else "proj.weight") in output


def test_one_file_or_folder_of_a_repository():
    with pytest.raises(ValueError, match=r"q8\.gguf: name one, as in me/several/q4"):
        local_path("me/several")
    assert files_in((file := local_path("me/several/q4[k].gguf")).parent) == {file.name}
    assert files_in(local_path("me/several/vae/")) == {"config.json", "a.safetensors"}


def test_offline_the_cache_serves(monkeypatch):
    folder = local_path("me/sharded")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert local_path("me/sharded") == folder
    for name, whole in [("me/several", False), ("me/sharded", True)]:
        with pytest.raises(FileNotFoundError, match="cannot be reached"):
            local_path(name, whole=whole)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("me/absent", "No such file or folder: 'me/absent', and Hugging Face has no model"),
        ("me/gated", "is gated"),
        ("me/pickled", "never loaded"),
        ("me/sharded/absent", "has no file at 'absent'"),
    ],
)
def test_what_the_hub_cannot_give(name, message):
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        local_path(name)


def test_paths_need_no_hub(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    (tmp_path / "me/sharded").mkdir(parents=True)
    assert local_path("me/sharded").resolve() == tmp_path / "me/sharded"
    for name in ("", "typo", "./me/typo", "../typo", tmp_path / "typo", "a/b.safetensors", "me/sharded/typo"):
        with pytest.raises(FileNotFoundError, match="No such file or folder"):
            local_path(name)
    with pytest.raises(RuntimeError, match="its hub extra"):
        local_path("me/other")
