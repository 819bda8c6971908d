"""A job's handle on engine processes, without Snakemake."""

import io
import sys
from dataclasses import replace

import psutil
import pytest
from tokenizers import Tokenizer, decoders, models

from fakes import RUNNER, make_trial
from gensweep.config.sweep import Measure
from gensweep.core import lifetime
from gensweep.core.records import Prompt
from gensweep.data.stop_strings import decode_until_stop
from gensweep.engines.base import Decoding
from gensweep.measure.batches import make_batches
from gensweep.measure.caller import Caller
from gensweep.measure.schedule import Schedule
from gensweep.runtime.supervisor import Supervisor
from gensweep.specs.job import Job
from gensweep.specs.targets import Runner

pytestmark = pytest.mark.slow

ENGINE = """
import subprocess

class Counting:
    def load(self, path, setup):
        command = "sleep 60 > /dev/null & echo $!"  # its parent exits, so it is an orphan
        self.orphan = int(subprocess.check_output(command, shell=True))

    def settings(self):
        return {"orphan": self.orphan}

    def generate(self, prompts, decoding, mark):
        return [[3 + (row[-1] + n) % 9 for n in range(decoding.max_new_tokens)] for row in prompts]
"""


@pytest.fixture
def create_supervisor(tmp_path):
    (tmp_path / "engine.py").write_text(ENGINE)
    tokenizer = Tokenizer(models.WordLevel({char: id for id, char in enumerate("___abcdefghi")}))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    artifact = replace(RUNNER.target, engine=f"{tmp_path}/engine.py:Counting", tokenizer=tmp_path)
    job = Job(tmp_path / "log", io.StringIO(), tmp_path, [])
    return lambda: Supervisor(Runner(artifact), job)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux adopts orphans")
def test_closing_a_worker_ends_its_own_orphans_and_no_others(create_supervisor):
    lifetime.adopt_orphans()
    try:
        with create_supervisor() as first, create_supervisor() as second:
            with first.use_worker() as one, second.use_worker() as two:
                orphans = [worker.loaded["settings"]["orphan"] for worker in (one, two)]
            first.stop()
            assert list(map(psutil.pid_exists, orphans)) == [False, True]
    finally:
        lifetime._call_prctl(lifetime.PR_SET_CHILD_SUBREAPER, 0)
    assert not psutil.pid_exists(orphans[1])


@pytest.mark.parametrize(
    ("stop", "texts", "token_counts"),
    [(("de", "z"), ["abc", "c"], [5, 3]), (("cd",), ["ab", ""], [4, 2]), (("i",), None, [8, 7])],
)
def test_stop_strings_end_the_text_the_count_and_the_call(
    create_supervisor, tmp_path, stop, texts, token_counts
):
    trial = replace(make_trial(decoding=Decoding(8), batch_size=2), stop=stop)
    batches = make_batches([Prompt(0, [0], ""), Prompt(1, [2], "")], trial)
    with create_supervisor() as supervisor, supervisor.use_worker() as worker:
        caller = Caller(worker, batches, measure := Measure(warmup=0, repeats=2, max_other_load=99))
        schedule = Schedule(caller)
        schedule.run_survey(1, measure)
    outputs, others = caller.list_outputs()
    decoded = [decode_until_stop(tmp_path, output.tokens, stop) for output in outputs]
    assert (decoded, others) == (texts or ["abcdefgh", "cdefgh"], [])
    assert [call.tokens for call in schedule.timed] == [sum(token_counts)] * 2
    assert caller.step_counts == {0: max(token_counts)}
    assert [call.phase for call in schedule.calls[:-2]] == ["warmup"] * bool(texts)
