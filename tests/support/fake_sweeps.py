"""A seeded stand-in for `run_sweep`, with its own clock and cache, for tests of the search."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import pandas as pd

from gensweep.core.errors import UserError
from gensweep.measure.rounds import ROUNDS

STARTUP_S = 2
STOP_S = 2  # from a timeout until the sweep's processes have ended
REFINEMENT_KEYS = ("speculate", "threads")
WIDE_PRECISIONS = ("fp32", "bf16", "int8", "q8_0")


def get_weights(variant):
    """The settings that decide a variant's artifact and its quality."""
    return {key: value for key, value in variant.items() if key not in REFINEMENT_KEYS}


class FakeSweeps:
    """`rates`, `gates` and `faults` override the seeded values, by variant name."""

    def __init__(self, seed, fault_share=0.0, cost_scale=1.0):
        self.seed, self.fault_share, self.cost_scale = seed, fault_share, cost_scale
        self.now = 0.0
        self.interrupt_at = float("inf")
        self.rates, self.gates, self.faults = {}, {}, {}
        self.disturbed_names = set()
        self.cached, self.configs = set(), []
        self.held_out_passes = []  # the variants whose gate has said `pass` on held-out prompts

    def get_time(self):
        return self.now

    def draw(self, *key):
        return random.Random(json.dumps([self.seed, *key], sort_keys=True)).random()

    def get_rate(self, name, variant, batch_size=1):
        if name in self.rates:
            return self.rates[name]
        rate = 20 + 100 * self.draw("engine", variant["engine"])
        rate *= 0.8 + 0.5 * self.draw("weights", get_weights(variant))
        for key in set(REFINEMENT_KEYS) & set(variant):
            rate *= 0.6 + 1.2 * self.draw(key, variant["engine"], variant[key])
        return rate * batch_size / (1 + (batch_size / 32) ** 2)  # the peak is at 32

    def get_gate(self, name, variant, is_held_out):
        if (name, is_held_out) in self.gates:
            return self.gates[name, is_held_out]
        if self.draw("overfit", variant, is_held_out) < self.fault_share:
            return "unclear"
        pass_share = 1 - self.fault_share if variant["precision"] in WIDE_PRECISIONS else 0.4
        return "pass" if self.draw("gate", get_weights(variant)) < pass_share else "fail"

    def get_fault(self, name, variant):
        index = int(3 * self.draw("fault", variant) / (self.fault_share or 1e-9))
        return self.faults.get(name) or {0: "crash", 1: "error", 2: "hang"}.get(index)

    def spend(self, key, seconds, deadline):
        """Do one job, unless it is cached."""
        key = json.dumps(key, sort_keys=True)
        end = self.now + (0 if key in self.cached else seconds)
        if self.interrupt_at < min(end, deadline):
            self.now, self.interrupt_at = max(self.now, self.interrupt_at), float("inf")
            raise KeyboardInterrupt
        if end > deadline:
            self.now = deadline + STOP_S
            raise TimeoutError
        self.now = end
        self.cached.add(key)

    def run_sweep(self, config, workspace, *, options, timeout_s, log_file):
        deadline = self.now + timeout_s
        self.configs.append(config)
        self.spend(len(self.configs), STARTUP_S, deadline)
        sizes = config["workloads"]["prompts"]["batch_size"]
        rows = [
            self.run_cell(config, name, variant, size, deadline)
            for size in (sizes if isinstance(sizes, list) else [sizes])
            for name, variant in config["variants"].items()
        ]
        eligible = [row for row in rows if row["status"] == "ok" and not row["why_not"]]
        for number in range(ROUNDS if config["confirm"] else 0):
            self.spend([number, rows], sum(0.6 * row["run_s"] for row in eligible), deadline)
        if eligible:
            max(eligible, key=lambda row: row["tokens_per_s"])["recommended"] = True
        directory = Path(workspace, "results", config["name"])
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "results.json").write_text(json.dumps(rows))
        calls = [(row["cell_id"], 60 * row.get("run_s", 0)) for row in rows] * 10
        samples = pd.DataFrame(calls, columns=["cell_id", "latency_ms"])
        return SimpleNamespace(cells=pd.DataFrame(rows), samples=samples)

    def run_cell(self, config, name, variant, size, deadline):
        is_held_out = "held_out" in config["datasets"]["prompts"]["path"]
        cell = [variant, size, is_held_out]
        row = dict.fromkeys(["why_not", "quality_gate", "speedup_low", "speedup_high"])
        row |= {
            "variant": name,
            "batch_size": size,
            "cell_id": f"{name}-{size}",
            "recommended": False,
        }
        fault = self.get_fault(name, variant)
        export_s = 1e9 if fault == "hang" else 5 + 25 * self.draw("export", get_weights(variant))
        self.spend([get_weights(variant), fault], self.cost_scale * export_s, deadline)
        if fault == "error":
            raise UserError("could not build the environment")
        if fault == "crash":
            return row | {"status": "failed", "reason": "the engine crashed"}
        rate = self.get_rate(name, variant, size)
        run_s = self.cost_scale * (2 + 400 / self.get_rate(name, variant))
        self.spend(cell, run_s, deadline)
        row |= {"status": "ok", "tokens_per_s": rate, "run_s": run_s, "load_s": 0.4 * run_s}
        row["disturbed"] = name in self.disturbed_names
        if not config["quality"]:
            return row
        for part in range(4):
            self.spend([*cell, part], run_s, deadline)
        gate = self.get_gate(name, variant, is_held_out)
        if gate == "pass" and is_held_out:
            self.held_out_passes.append(variant)
        why_not = None if gate == "pass" else f"quality: {gate}"
        columns = {"quality_gate": gate, "top1_agreement": 0.97, "quality_positions": 100}
        return row | columns | {"why_not": why_not}
