import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference values, which is not part of the project."""
    if not os.environ.get("ONWARD_SHARED"):
        pytest.skip("set ONWARD_SHARED to the folder of real data and reference values")
    return Path(os.environ["ONWARD_SHARED"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def temporary_feature_cache(tmp_path_factory):
    os.environ["ONWARD_FEATURES"] = str(tmp_path_factory.mktemp("features"))
    os.environ.pop("ONWARD_FEATURES_GB", None)


def pytest_runtest_setup(item):
    gc.collect()
    gc.freeze()  # or each collection would walk through all that imports and earlier tests have left
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def image_root(tmp_path_factory):
    import tiny

    return tiny.write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture
def train(image_root, tmp_path):
    """`train(name, more_overrides, out)` runs a shipped recipe at small size, into `tmp_path / out`."""
    import onward
    import tiny

    return lambda name, more=None, out="run": onward.train(name, tiny.overrides(name, image_root, tmp_path / out, more))


@pytest.fixture(scope="session")
def golden(shared):
    """Values computed in float64 by the methods' official code."""
    return dict(np.load(shared / "golden" / "reference.npz"))
