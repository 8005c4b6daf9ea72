"""A Hub that is switched off, closed or silent."""

import socket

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
