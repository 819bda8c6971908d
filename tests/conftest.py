import functools
import os
from pathlib import Path

import pytest

import tiny_models
from gensweep.core.machine import has_device
from gensweep.core.variables import PRIVACY_VARIABLES

os.environ.update(PRIVACY_VARIABLES)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not has_device("cuda"):
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model("t5") is the directory of a tiny model. Tests must not change it."""

    @functools.cache
    def build(model_type="llama", **overrides):
        return tiny_models.build_model(tmp_path_factory.mktemp(model_type), model_type, **overrides)

    return build


@pytest.fixture(scope="session")
def shared_data():
    """Public prompt files, which are not part of the repository."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("../shared/data is absent")
    return directory
