"""The limit on open files. Each request in flight takes one in the client and one in the server."""

import resource
from contextlib import suppress

MAX_OPEN_FILES = 2**16


def raise_file_limit() -> int:
    """Raise this process's soft limit as far as is allowed and useful, and return it."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    target = min(MAX_OPEN_FILES, hard_limit) if hard_limit > 0 else MAX_OPEN_FILES
    if 0 < soft_limit < target:
        with suppress(ValueError, OSError):  # macOS has a further limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard_limit))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
