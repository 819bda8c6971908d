"""Does a new LoRA adapter reach flan-t5-small on CTranslate2 int8 in under 5 s?"""

from benchmarks.harness import SURVEY_ONLY, read_cells, report, time_sweep

TARGET_S = 5


def main() -> None:
    """The sweep times the code that a shipped directory's `refresh` runs."""
    config = {
        "models": {"t5": "google/flan-t5-small"},  # refreshed with a LoRA on every linear layer
        "variants": {"ct2": {"engine": "ctranslate2", "precision": "int8"}},
        "workloads": {"rl": {"prompt_tokens": 16, "new_tokens": 8, "refresh_every": 512}},
        "measure": {"warmup": 1, "repeats": 2},
    }
    time_sweep("refresh", config | SURVEY_ONLY, "--fresh")
    cell = read_cells("refresh")["ct2", "rl"]
    report(
        "refresh of flan-t5-small on CTranslate2 int8",
        f"{cell['refresh_s']:.2f} s (mean of 3), "
        f"{'under' if cell['refresh_s'] < TARGET_S else 'over'} the target of {TARGET_S} s",
    )
