import logging

import pytest
import torchvision
from data_helpers import write_folder

from onward.data import convert


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    def refuse(*_, **__):
        pytest.fail("a test tried to download")

    monkeypatch.setenv("ONWARD_DATA", str(tmp_path / "downloads"))
    monkeypatch.setattr(torchvision.datasets.cifar, "download_and_extract_archive", refuse)
    monkeypatch.setattr(torchvision.datasets.svhn, "download_url", refuse)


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
