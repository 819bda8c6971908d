"""How often two identical variants get a false verdict, on a real engine."""

from collections import Counter

from benchmarks.harness import SMALL, read_cells, report, time_sweep

TRIALS = 20


def main() -> None:
    variant = {"engine": "onnxruntime", "precision": "int8"}
    config = {
        "models": {"smol": SMALL},
        # Stating a default changes nothing in the engine, but gives the twin timings of its own.
        "variants": {"first": variant, "twin": {**variant, "options": {"spinning": True}}},
        "workloads": {"grid": {"prompt_tokens": 16, "new_tokens": 16}},
        "measure": {"warmup": 1, "repeats": 4},
        "quality": False,
    }
    verdicts: Counter[str] = Counter()
    for _ in range(TRIALS):
        time_sweep("identical", config, "--fresh")
        verdicts[read_cells("identical")["twin", "grid"]["verdict"]] += 1
    false = verdicts["faster"] + verdicts["slower"]
    report("identical variants", f"{false} false verdicts in {TRIALS} trials: {dict(verdicts)}")
