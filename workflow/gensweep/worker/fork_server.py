"""A process that imports torch and transformers once, and forks a new worker for each request.

It never loads a model, so every worker has its own weights, allocator state and thread pools.
A worker's parent is a monitor process, which reports its exit code and ends its descendants.
"""

import ctypes
import gc
import importlib
import json
import mmap
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from array import array
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NoReturn

from gensweep.core import lifetime
from gensweep.core.memory import list_descendants
from gensweep.worker.main import serve_requests

PRELOADED = (
    *("transformers.generation.utils", "transformers.modeling_layers"),
    "gensweep.engines.torch.artifact",
)
IDLE_TIMEOUT_S = 600
MAX_DESCRIPTORS = 4
MADV_POPULATE_READ = 22
Range = tuple[int, int]  # address, byte count


def _preload_libraries() -> bool:
    """Returns whether forking is safe: no library has started a thread, as a GPU's driver does."""
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # or a worker's collections would copy every page
    gc.enable()
    return len(list(Path("/proc/self/task").iterdir())) == 1


def _list_resident_file_ranges() -> list[Range]:
    """The pages of libraries that importing has touched. A fork does not inherit their mapping."""
    ranges = []
    with suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            addresses, permissions, _, _, inode, *_ = line.split()
            if inode == b"0" or not permissions.startswith(b"r"):
                continue
            address, end = (int(text, 16) for text in addresses.split(b"-"))
            size, offset = (8 * count // mmap.PAGESIZE for count in (end - address, address))
            entries = array("Q", os.pread(pagemap.fileno(), size, offset))
            for is_present, pages in groupby(entry >> 63 for entry in entries):
                byte_count = len(list(pages)) * mmap.PAGESIZE
                if is_present:
                    ranges.append((address, byte_count))
                address += byte_count
    return ranges


def _run_worker(request: bytes, descriptors: list[int], resident: list[Range]) -> None:
    import torch

    settings, (log, requests, replies, *_) = json.loads(request), descriptors
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(settings["directory"])
    os.environ.clear()
    os.environ.update(settings["variables"])
    lifetime.record_stops()  # before the next line starts a thread
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    advise = ctypes.CDLL(None).madvise
    for address, byte_count in resident:  # so that peak_rss_mb is that of a new process
        advise(ctypes.c_void_p(address), ctypes.c_size_t(byte_count), MADV_POPULATE_READ)
    serve_requests(requests, replies)


def _kill_descendants() -> None:
    for pid in list_descendants():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _monitor_worker(connection: socket.socket, resident: list[Range], import_s: float) -> None:
    """Send the worker's process id and then its exit code. End it when the job hangs up."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    lifetime.adopt_orphans()
    descriptors = socket.recv_fds(connection, 1, MAX_DESCRIPTORS)[1]
    with connection.makefile("rb") as lines:
        request = lines.readline()
    if not (worker_pid := os.fork()):
        connection.close()
        _run_worker(request, descriptors, resident)
        return
    for descriptor in descriptors:
        os.close(descriptor)

    def kill_on_hangup() -> None:
        with suppress(OSError):
            connection.recv(1)
        _kill_descendants()

    (watcher := threading.Thread(target=kill_on_hangup)).start()
    with suppress(OSError):
        connection.sendall(json.dumps([worker_pid, os.getpid(), import_s]).encode() + b"\n")
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(worker_pid, 0)[1]))
    watcher.join()
    with suppress(ChildProcessError):
        while os.wait():
            _kill_descendants()


def _exit_after_monitoring(*arguments: object) -> NoReturn:
    status = 0
    try:
        _monitor_worker(*arguments)  # type: ignore[arg-type]
    except BaseException:
        traceback.print_exc()
        status = 1
    os._exit(status)


def serve_forks(listener: socket.socket, owner: socket.socket) -> None:
    """Serve until `owner` is closed at its other end, or no request has come for a long time."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    start = time.process_time()
    can_fork = _preload_libraries()
    import_s, resident = time.process_time() - start, _list_resident_file_ranges()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps monitors
    while select.select([listener, owner], [], [], IDLE_TIMEOUT_S)[0] == [listener]:
        with listener.accept()[0] as connection:
            if can_fork and lifetime.is_same_user(connection) and not os.fork():
                listener.close()
                owner.close()
                _exit_after_monitoring(connection, resident, import_s)
    os._exit(0)  # unloading the libraries takes a second


if __name__ == "__main__":
    serve_forks(*(socket.socket(fileno=int(number)) for number in sys.argv[1:]))
