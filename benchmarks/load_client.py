"""The load client's own error, beside GuideLLM's, against a stub server of known speed."""

import json
import os
import subprocess
import sys
import time
from itertools import takewhile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.harness import ROOT, WORK, install_environment, report
from gensweep.core.variables import PRIVACY_VARIABLES
from gensweep.runtime.file_limit import raise_file_limit
from gensweep.specs.servers import Endpoint

sys.path.append(str(ROOT / "tests" / "support"))
from server_fixtures import create_server, make_requests, run_stub

PEER = "guidellm[perf]==0.8.1"
TTFT_MS, TPOT_MS, NEW_TOKENS, REQUESTS_PER_USER = 200, 20, 128, 3
USER_COUNTS = [8, 64, 128, 512]  # GuideLLM takes about 50 s for each
FURTHER_USER_COUNTS = [256, 1024]  # for our client alone, and outside the compared wall time
MAX_ERROR = 0.1
DIRECTORY = WORK / "load_client"


class Point(NamedTuple):
    """Medians, as a client read them."""

    user_count: int
    ttft_ms: float
    tpot_ms: float
    failed_count: int

    @property
    def error(self) -> float:
        return max(abs(self.ttft_ms / TTFT_MS - 1), abs(self.tpot_ms / TPOT_MS - 1))


def install_peer() -> Path:
    """GuideLLM's program, in an environment of its own."""
    return install_environment("guidellm", [PEER]).with_name("guidellm")


def _measure_ours(url: str, user_counts: list[int]) -> list[Point]:
    points = []
    with create_server(Endpoint(url), DIRECTORY) as server:
        server.start()
        for user_count in user_counts:
            requests = make_requests(REQUESTS_PER_USER * user_count, NEW_TOKENS, force_length=True)
            run = server.run_load(requests, 60, concurrency=user_count)
            replies = [reply for reply in run.replies if not reply.error]
            ttft_s = median(r.chunk_times_s[0] - r.due_s for r in replies)
            decode_s = median(r.chunk_times_s[-1] - r.chunk_times_s[0] for r in replies)
            tpot_s = decode_s / (NEW_TOKENS - 1)
            points.append(
                Point(user_count, 1e3 * ttft_s, 1e3 * tpot_s, len(requests) - len(replies))
            )
    return points


def _measure_peer(program: Path, url: str, user_counts: list[int]) -> list[Point]:
    """All points in one call, so that it pays for its start-up once."""
    request_counts = [REQUESTS_PER_USER * user_count for user_count in user_counts]
    prompts_file, output_file = DIRECTORY / "prompts.json", DIRECTORY / "guidellm.json"
    prompts = [request.text for request in make_requests(max(request_counts))]
    prompts_file.write_text(
        json.dumps([{"prompt": text, "output_tokens_count": NEW_TOKENS} for text in prompts])
    )
    options = {
        "backend": {"kind": "openai_http", "target": url, "request_format": "/v1/completions"},
        "profile": {"kind": "concurrent", "streams": user_counts},
        "constraint": {"kind": "max_requests", "count": request_counts},
        "data": {"kind": "json_file", "path": str(prompts_file)},
        "output": {"kind": "json", "path": str(output_file)},
    }
    arguments = [f"--{name}={json.dumps(value)}" for name, value in options.items()]
    offline = {"HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
    with (WORK / "bench.log").open("a") as log:
        subprocess.run(
            [program, "run", *arguments, "--disable-console"],
            cwd=DIRECTORY,
            env=os.environ | PRIVACY_VARIABLES | offline,
            stdout=log,
            stderr=log,
            check=True,
        )
    results = [one["metrics"] for one in json.loads(output_file.read_bytes())["benchmarks"]]
    return [
        Point(
            user_count,
            metrics["time_to_first_token_ms"]["successful"]["median"],
            metrics["inter_token_latency_ms"]["successful"]["median"],
            metrics["request_totals"]["errored"],
        )
        for user_count, metrics in zip(user_counts, results, strict=True)
    ]


def _report_client(name: str, points: list[Point], wall_s: float) -> None:
    for point in points:
        report(
            f"{name}, {point.user_count} users",
            f"first token {point.ttft_ms:.1f} ms ({point.ttft_ms / TTFT_MS - 1:+.1%}), "
            f"per token {point.tpot_ms:.2f} ms ({point.tpot_ms / TPOT_MS - 1:+.1%}), "
            f"{point.failed_count} failed",
        )
    accurate = list(takewhile(lambda p: p.error <= MAX_ERROR and not p.failed_count, points))
    bounds = [f"at least {point.user_count}" for point in accurate[-1:]]
    bounds += [f"fewer than {point.user_count}" for point in points[len(accurate) :][:1]]
    report(f"{name}, users with an error within {MAX_ERROR:.0%}", ", ".join(bounds))
    report(f"{name}, wall time for the shared points", f"{wall_s:.0f} s")


def main(part: str = "all") -> None:
    """`load_client:smoke` runs one small point."""
    user_counts, further = ([8], []) if part == "smoke" else (USER_COUNTS, FURTHER_USER_COUNTS)
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    program = install_peer()
    raise_file_limit()  # the stub and the peer inherit it
    with run_stub(f"--ttft-ms {TTFT_MS} --tpot-ms {TPOT_MS}") as url:
        start = time.perf_counter()
        ours = _measure_ours(url, user_counts)
        wall_s = time.perf_counter() - start
        _report_client("gensweep", sorted(ours + _measure_ours(url, further)), wall_s)
        start = time.perf_counter()
        theirs = _measure_peer(program, url, user_counts)
        _report_client("GuideLLM", theirs, time.perf_counter() - start)
