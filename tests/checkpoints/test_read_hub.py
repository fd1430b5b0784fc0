"""The real client, against a hub on loopback that can fail."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from huggingface_hub.utils import _http
from safetensors.torch import save

from qgen.checkpoints import CheckpointError, load

MODEL, COMMIT = "someone/model", "a" * 40
WEIGHTS = save({"up.weight": torch.ones(2, 32)})
FAILURES = [429, 503, 403, "slow", "dropped", "offline"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        name = path.split("/", 5)[-1]
        if hub.failure and hub.failing in path:
            if hub.failure == "slow":
                hub.closing.wait(0.5)
            return self.answer(hub.failure) if isinstance(hub.failure, int) else None
        if "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(x), "oid": COMMIT} for n, x in hub.files.items()]
            return self.answer(200, json.dumps(tree).encode())
        if path.startswith("/api/"):
            return self.answer(200, json.dumps({"id": MODEL, "sha": COMMIT}).encode())
        if name not in hub.files:
            return self.answer(404, **{"X-Error-Code": "EntryNotFound"})
        return self.answer(200, hub.files[name], ETag=hashlib.sha1(hub.files[name]).hexdigest())

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body)), "X-Repo-Commit": COMMIT}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *words):
        pass


@pytest.fixture
def hub(folder, monkeypatch):
    from huggingface_hub import file_download, hf_api

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {"model.safetensors": WEIGHTS, "config.json": b'{"name": "x"}', "extra/vocab.txt": b"a"}
    server.failure, server.closing, address = (
        None,
        threading.Event(),
        f"http://127.0.0.1:{server.server_port}",
    )
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(folder / "cache"),
        "HF_ASSETS_CACHE": str(folder / "assets"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for key, value in settings.items():
        monkeypatch.setattr(constants, key, value)
    monkeypatch.setattr(
        "huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", folder / "assets", raising=False
    )
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def fail(failure, failing=""):
        server.failure, server.failing = failure, failing
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", failure == "offline")
        if failure == "slow":
            monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.02)
            monkeypatch.setattr(file_download, "_ETAG_RETRY_TIMEOUT", 0.02)

    server.fail = fail
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def test_files_are_found_listed_or_absent(hub):
    found = load(MODEL)
    assert found.config == {"name": "x"} and found.source.listing() == sorted(hub.files)
    assert found.source.find("extra/vocab.txt").read_bytes() == b"a" and found.source.find("absent") is None


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_is_not_an_absent_file(hub, failure):
    source = load(MODEL).source
    hub.fail(failure)
    with pytest.raises(CheckpointError, match=r"the hub did not give extra/vocab\.txt"):
        source.find("extra/vocab.txt")
    with pytest.raises(CheckpointError, match="the hub did not give the list of its files"):
        source.listing()


@pytest.mark.parametrize("failing", ["config.json", "model.safetensors", "/tree/"])
def test_convert_fails_with_the_hub(hub, command, folder, failing):
    hub.fail(503, failing)
    assert "503" in command("convert", MODEL, "out", "--scheme", "nf4", status=1).err
    assert not (folder / "out").exists()


@pytest.mark.parametrize("failure", [503, "offline"])
def test_what_the_hub_once_said_holds_without_it(hub, failure):
    del hub.files["config.json"]
    load(MODEL).source.listing()
    hub.fail(failure)
    found = load(MODEL)
    assert (
        found.config == {} and found.source.listing() == sorted(hub.files) and not found.source.find("absent")
    )
    with pytest.raises(CheckpointError, match=r"vocab\.txt"):
        found.source.find("extra/vocab.txt")


def test_a_downloaded_sharded_model_opens_offline(hub):
    hub.files["part.safetensors"] = hub.files.pop("model.safetensors")
    hub.files["model.safetensors.index.json"] = b'{"weight_map": {"up.weight": "part.safetensors"}}'
    snapshot_download(MODEL)
    hub.fail("offline")
    found = load(MODEL)
    assert found["up.weight"].sum() == 64 and found.source.listing() == sorted(hub.files)
