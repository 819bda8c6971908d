"""The one place where tokens are counted and timed, on a fake clock."""

import pytest

from gensweep.core.errors import EngineFailure
from gensweep.engines.base import Decoding, Engine
from gensweep.worker.clock import time_call

EOS = 2


class Scripted(Engine):
    """Spends the given seconds before each mark, and leaves queued work for `synchronize`."""

    def __init__(self, rows, steps=(), queued_s=0.0):
        self.rows, self.steps, self.queued_s = rows, steps, queued_s
        self.now, self.pending_s = 100.0, 50.0

    def generate(self, prompts, decoding, mark):
        for seconds, arguments in self.steps:
            self.now += seconds
            mark(**arguments)
        self.pending_s = self.queued_s
        return self.rows

    def synchronize(self):
        self.now, self.pending_s = self.now + self.pending_s, 0.0

    def run(self, decoding, prompts=None):
        prompts = prompts or [[7, 8, 9]] * len(self.rows)
        return time_call(self, prompts, decoding, (EOS,), lambda: self.now)


def test_padding_after_the_end_is_neither_counted_nor_timed_even_when_pad_is_eos():
    result = Scripted([[5, EOS, EOS, EOS], [5, 6, 7, 8]], [(1, {})] * 4).run(Decoding(64))
    assert result["outputs"] == [[5, EOS], [5, 6, 7, 8]]
    assert result["times"] == [[1, 2], [1, 2, 3, 4]]


def test_a_step_of_several_tokens_counts_them_all():
    result = Scripted([[5, 6, 7, 8]], [(1, {}), (2, {"tokens": 3})]).run(Decoding(4))
    assert result["times"] == [[1, 3, 3, 3]]


def test_rows_can_be_marked_apart():
    result = Scripted([[5], [6]], [(1, {"row": 1}), (1, {"row": 0})]).run(Decoding(1))
    assert result["times"] == [[2], [1]]


def test_the_clock_waits_for_this_calls_device_work_and_not_for_earlier_work():
    assert Scripted([[5]], [(1, {})], queued_s=3).run(Decoding(1))["seconds"] == 4


@pytest.mark.parametrize(("steps", "beams"), [([], 1), ([(1, {})], 1), ([(1, {})] * 2, 4)])
def test_times_are_empty_unless_each_final_token_has_one(steps, beams):
    assert Scripted([[5, 6]], steps).run(Decoding(2, num_beams=beams))["times"] == [None]


@pytest.mark.parametrize(
    ("rows", "decoding", "message"),
    [
        ([[7, 8, 9, 5, 6]], Decoding(2), "new tokens alone"),
        ([[]], Decoding(2), "0 tokens"),
        ([[5, EOS, EOS]], Decoding(3, force_length=True), "after 2 of exactly 3"),
        ([[5], [6]], Decoding(1, num_beams=2), "2 outputs for 1 prompts"),
    ],
)
def test_outputs_that_would_give_a_wrong_count_are_refused(rows, decoding, message):
    with pytest.raises(EngineFailure, match=message):
        Scripted(rows).run(decoding, prompts=[[7, 8, 9]])


def test_a_time_from_another_clock_is_refused():
    with pytest.raises(EngineFailure, match="outside the call"):
        Scripted([[5]], [(1, {"at": 1.7e9})]).run(Decoding(1))
