"""A Hub that is switched off, closed or silent, or that refuses."""

import json
import socket
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants

from evomerge import InputError
from evomerge.checkpoints.hub import outage
from evomerge.checkpoints.loader import ModelLoader
from tiny import WHISPER


@pytest.fixture(scope="module")
def cached():
    return ModelLoader()(WHISPER).fingerprint


@pytest.fixture(params=["offline", "closed", "silent"])
def cause(request, cached, monkeypatch):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if request.param == "silent":
            server.listen()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", request.param == "offline")
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
        outage.cache_clear()
        yield "HF_HUB_OFFLINE forbids" if request.param == "offline" else "cannot be reached"
    outage.cache_clear()


def test_a_cached_model_still_opens_and_another_is_refused_with_the_cause(cause, cached):
    assert ModelLoader()(WHISPER).fingerprint == cached
    with pytest.raises(InputError, match=f"not all of it is in the cache .*{cause}"):
        ModelLoader()("nobody/nothing")


class Hub(BaseHTTPRequestHandler):
    """Each repository is named for what it answers."""

    def do_GET(self):
        refusals = {
            "gated": (403, "GatedRepo", "You are not in the authorized list"),
            "revised": (404, "RevisionNotFound", "Invalid rev id: v9"),
            "absent": (404, "RepoNotFound", "Repository not found"),
            "blocked": (403, "", "This token may not read it"),
        }
        status, code, words = next((one for name, one in refusals.items() if name in self.path), (200, "", ""))
        files = [{"type": "file", "path": "README.md", "size": 1, "oid": "0" * 40}]
        model = {"id": "a/empty", "sha": "1" * 40, "siblings": [{"rfilename": "README.md"}]}
        body = json.dumps({"error": words} if words else files if "/tree/" in self.path else model).encode()
        self.send_response(status)
        for header, value in ("X-Error-Code", code), ("X-Error-Message", words), ("Content-Length", str(len(body))):
            if value:
                self.send_header(header, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        outage.cache_clear()
        yield
        server.shutdown()
    outage.cache_clear()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a/gated", "is gated .*not in the authorized list.* Ask for access"),
        ("a/revised@v9", "no revision 'v9'.*Invalid rev id"),
        ("a/absent", "no such repository .*Repository not found"),
        ("a/blocked", "This token may not read it"),
    ],
)
def test_a_refusal_has_the_hubs_reason(hub, name, message):
    with pytest.raises(InputError, match=message):
        ModelLoader()(name)


def test_looking_for_files_that_a_repository_lacks_prints_nothing(hub, capfd, caplog, recwarn):
    with pytest.raises(InputError, match="no weights here"):
        _ = ModelLoader()("a/empty").tensors
    assert (capfd.readouterr().err, caplog.text, list(recwarn)) == ("", "", [])
