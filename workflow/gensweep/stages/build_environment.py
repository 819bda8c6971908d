"""Build an engine's environment. A failure is stored, so that it costs only that engine's cells."""

import time
import traceback

from gensweep.core.errors import EngineFailure
from gensweep.runtime import builder
from gensweep.specs.job import Job
from gensweep.store.cache import write_atomically


def build_environment(spec: builder.EnvironmentBuild, job: Job) -> None:
    """Build the environment, or store the reason where the jobs that need it will look."""
    start = time.perf_counter()
    failure_file = job.get_environment_failure_file(spec.key)
    failure_file.unlink(missing_ok=True)
    try:
        if builder.build_environment(spec, job.print_status):
            job.print_status(
                f"Built the {spec.name} environment in {time.perf_counter() - start:.0f} s"
            )
    except EngineFailure as error:
        traceback.print_exc()
        job.print_status(f"error: {error} See {job.log}")
        write_atomically(failure_file, str(error).encode())
