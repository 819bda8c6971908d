"""What a test needs of the machine. In CI, a missing requirement fails the test."""

import os
import shutil

import pytest


def skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def require_program(name):
    if not shutil.which(name):
        skip_outside_ci(f"{name} is not on PATH")
