"""Which prompts calibrate a `tuned` export, and what its key holds."""

from dataclasses import replace
from pathlib import Path

import pytest

from conformance_exports import make_setup
from gensweep.config.sweep import Quality
from gensweep.data import builtin
from gensweep.data.conversation import make_user_turn
from gensweep.data.record import Record, Sample
from gensweep.plan.calibration import plan_calibration
from gensweep.specs.inputs import PromptSet
from gensweep.specs.targets import Artifact, Environment
from gensweep.stages import calibration
from gensweep.store.cache import build_entry


def make_sample(timed, spare):
    records = [Record(n, make_user_turn(text)) for n, text in enumerate([*timed, *spare])]
    return Sample(records[: len(timed)], records[len(timed) :], len(records), "prompt")


def test_no_text_that_the_gate_can_see_is_selected():
    first = make_sample("ab", "cdefg" + "achij")  # a is timed, and c has two ids
    second = make_sample("h", "")
    selected, none = calibration.select_spare_records([first, second])
    assert ([record.messages[0]["content"] for record in selected], none) == (["j", "i"], [])
    own = [record.messages for record in calibration._load_built_in_records()]
    assert len(own) == calibration.PROMPT_COUNT
    assert not [record for record in builtin.load_prompts() if record.messages in own]


@pytest.mark.slow
def test_built_in_prompts_follow_the_datasets_in_the_workloads_format(tiny_model, tmp_path):
    from transformers import AutoTokenizer

    source, entry = tiny_model(), tmp_path / "sample"
    build_entry(entry, lambda _: make_sample("a", ["b", "c", "long " * 500 + "end?", "short"]))
    spec = plan_calibration([PromptSet(Path(), entry)]).spec
    artifact = Artifact(
        tmp_path,
        "onnxruntime",
        Environment(),
        make_setup(source),
        source,
        False,
        Path(),
        None,
        spec,
    )
    built, record_ids = calibration.build_calibration(artifact)
    short, long, built_in, *_ = AutoTokenizer.from_pretrained(source).decode(built.prompts)
    assert (record_ids, len(built.prompts), len(built.prompts[1])) == ([4, 3], 32, 128)
    assert short == "<s>user: short\nassistant:"
    assert long.startswith("<s>user: long") and long.endswith("end?\nassistant:")
    assert built_in.startswith("<s>user: How do migrating")


def test_the_key_holds_the_prompts_and_the_limits_alone():
    timed = PromptSet(Path("timed"), Path("cache/records-1"))
    key = plan_calibration([timed]).key
    moved = replace(timed, sample=Path("other/records-1"))
    extras = replace(timed, for_quality=True), PromptSet(Path(), None, prompt_tokens=64)
    assert plan_calibration([moved, *extras], gate=Quality()).key == key
    others = [
        plan_calibration(),
        plan_calibration([replace(timed, sample=Path("cache/records-2"))]),
        plan_calibration([replace(timed, chat_template=False)]),
        plan_calibration([timed], gate=Quality(level="balanced")),
        plan_calibration([timed], gate=Quality(max_kl=0.01)),
    ]
    assert len({key, *(one.key for one in others)}) == 6


@pytest.mark.parametrize(
    ("gate", "expected"),
    [({}, 0.9670), ({"level": "balanced"}, 0.9054), ({"max_positions": 100}, 0.975)],
)
def test_the_target_exceeds_the_gates_limit(gate, expected):
    assert plan_calibration(gate=Quality(**gate)).spec.min_top1 == pytest.approx(expected, abs=1e-4)
