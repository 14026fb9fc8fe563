import logging
import socket

import pytest
from data_helpers import write_folder

from onward.data import convert


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    def look_up_local(host, *args, look_up=socket.getaddrinfo, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"a test tried to download from {host}")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_local)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("ONWARD_DATA", str(tmp_path / "downloads"))


@pytest.fixture(autouse=True)
def messages_reach_caplog(monkeypatch):
    """A run gives the logger a handler of its own and stops it propagating, unless it has one already."""
    logger = logging.getLogger("onward")
    monkeypatch.setattr(logger, "handlers", [logging.NullHandler()])
    monkeypatch.setattr(logger, "propagate", True)


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "images")


@pytest.fixture(scope="session")
def clean_shards(tmp_path_factory):
    """The standard data set, converted. Copy it before changing it."""
    root = tmp_path_factory.mktemp("clean")
    convert(write_folder(root / "images"), root / "shards")
    return root / "shards"
