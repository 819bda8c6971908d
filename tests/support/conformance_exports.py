"""Exporting for the conformance suite, with one process for all of an environment's exports."""

import atexit
import functools
import sys
import tempfile
from pathlib import Path

import yaml

import engine_environments
from gensweep.core.model_files import read_configs
from gensweep.engines import load_engine_class
from gensweep.engines.base import Exported, Setup
from gensweep.engines.model_info import parse_model_info
from gensweep.runtime.worker_process import Worker
from gensweep.specs.job import Job
from gensweep.specs.targets import Artifact, Runner
from locations import ROOT

MATRIX = yaml.safe_load((ROOT / "tests/conformance/support_matrix.yaml").read_bytes())


def make_setup(source, precision="fp32", **settings):
    return Setup(parse_model_info(*read_configs(source)), precision, **settings)


@functools.cache
def _start_worker(engine, environment):
    scratch = tempfile.TemporaryDirectory()
    directory = Path(scratch.name)
    artifact = Artifact(directory, engine, environment, Setup(None, ""), directory, False, Path())
    worker = Worker(Runner(artifact), Job(directory / "export.log", sys.stderr, directory, []))
    atexit.register(scratch.cleanup)
    atexit.register(worker.close)
    return worker


def export_model(engine, source, target, setup):
    """`Engine.export`, in the environment in which a sweep would call it."""
    environment = engine_environments.get_environment(engine, for_export=True)
    engine_environments.make_importable(engine)
    if environment == engine_environments.get_environment(engine):
        return load_engine_class(engine).export(source, target, setup)
    arguments = {"engine": engine, "source": source, "target": target, "setup": setup}
    return Exported(**_start_worker(engine, environment).send_request("export", **arguments))
