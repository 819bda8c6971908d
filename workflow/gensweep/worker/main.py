"""The engine process's loop: one JSON request per line in, one reply per line out."""

import json
import os
import signal
import sys
import traceback
from contextlib import suppress

from gensweep.core import lifetime
from gensweep.core.errors import EngineFailure, Unsupported, UserError
from gensweep.worker.service import Service


def serve_requests(requests_fd: int, replies_fd: int) -> None:
    """Answer requests until the job hangs up."""
    lifetime.set_parent_death_signal(
        signal.SIGKILL
    )  # or a hung engine would hold the machine for ever
    lifetime.raise_oom_score()
    lifetime.record_stops()
    lifetime.close_in_children(replies_fd)  # the job sees a crash as the end of this pipe
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    service = Service()
    with os.fdopen(requests_fd) as requests, os.fdopen(replies_fd, "w") as replies:
        for line in requests:
            method, arguments = json.loads(line)
            try:
                reply = ["ok", getattr(service, method)(**arguments)]
            except Unsupported as error:
                reply = ["unsupported", str(error)]
            except Exception as error:
                with suppress(OSError):  # the disk is full
                    traceback.print_exc()
                ours = isinstance(error, UserError | EngineFailure)
                status = "out of memory" if isinstance(error, MemoryError) else "failed"
                reply = [status, str(error) if ours else f"{type(error).__name__}: {error}"]
            print(json.dumps(reply, default=str), file=replies, flush=True)


if __name__ == "__main__":
    serve_requests(*map(int, sys.argv[1:]))
