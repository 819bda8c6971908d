"""`gensweep tune` through the real pipeline."""

import json
import signal
import subprocess
import sys

import pytest
import yaml

from sweeps import Project

pytestmark = pytest.mark.slow


def test_a_stopped_search_continues_to_a_winner_that_its_config_reproduces(tmp_path, tiny_model):
    project, directory = Project(tmp_path), tmp_path / "results" / "tune"
    project.environment["SLURM_CPUS_PER_TASK"] = "1"  # one core leaves no threads to search
    (tmp_path / "prompts.txt").write_text("".join(f"Name block {n} of code\n" for n in range(24)))
    arguments = ["tune", "--model", str(tiny_model()), "--prompts", "prompts.txt"]
    arguments += ["--budget=20m", "--engine=ct2", "--max-new-tokens=8", "--max-other-load=1000"]
    with subprocess.Popen(
        [sys.executable, "-m", "gensweep", *arguments],
        cwd=tmp_path,
        env=project.environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert any("Judging" in line for line in process.stderr)
        process.terminate()
        summary, _ = process.communicate()
    assert process.returncode == 128 + signal.SIGINT
    assert "The same command continues" in summary
    fallback = yaml.safe_load((directory / "winner.yaml").read_bytes())["variants"]
    assert fallback == {"baseline": {"engine": "torch", "precision": "fp32"}}

    done = project.run_command(*arguments)
    assert "Timing ctranslate2_int8\n" not in done.stderr
    assert "not finished" not in done.stdout
    document = project.read_document("tune")
    winner = document["cells"][document["answers"][0]["cell"]]
    assert (winner["engine"], winner["quality_gate"]) == ("ctranslate2", "pass")
    assert f"Winner: {winner['variant']}," in done.stdout
    assert (directory / "report.html").exists()

    search_lines = (directory / "search.jsonl").read_text().splitlines()
    seen = [json.loads(line)["messages"][0]["content"] for line in search_lines]
    (prompts,) = document["prompt_sets"].values()
    assert (len(seen), len(prompts)) == (12, 8)
    assert not [one for one in prompts if any(text in one["text"] for text in seen)]

    project.run_command("ship", directory, "-o", "shipped")
    assert (tmp_path / "shipped" / "run.py").exists()

    project.run_command("run", directory / "winner.yaml")
    (again,) = (cell for cell in project.read_document("tune")["cells"] if cell["recommended"])
    columns = "variant", "tokens_per_s", "top1_agreement", "measured_at"
    assert [again[name] for name in columns] == [winner[name] for name in columns]
