"""One suite for every engine. `-k openvino` selects one; support_matrix.yaml says what applies."""

import functools
import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

import conformance_models
import conformance_process
import engine_environments
from conformance_exports import MATRIX, export_model
from conformance_models import CONFLICTING_SETTINGS, CONTEXT, make_prompts
from conformance_process import ignore_mark
from gensweep.core.variables import build_engine_variables
from gensweep.engines import BUILT_IN, get_unsupported_reason, load_engine_class
from gensweep.engines.base import FEATURES, TUNED, Calibration, Decoding, Setup
from locations import ROOT

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples" / "my_engine.py"
ENGINES = {name: name for name in BUILT_IN} | {"plugin": f"{EXAMPLE}:MyEngine"}
LIBRARIES = {
    "torch": "torch",
    "plugin": "torch",
    "onnxruntime": "onnxruntime_genai",
    "openvino": "openvino",
    "ctranslate2": "ctranslate2",
    "llamacpp": "llama_cpp",
}
MIXED = make_prompts([9, 3, 20, 1, 14, 9, 33, 6])
EVEN = make_prompts([9] * 6, seed=1)
GREEDY = Decoding(16)
FORCED = Decoding(16, force_length=True)
SAMPLED = Decoding(12, force_length=True, temperature=1.0, seed=7)
LOGIT_TOLERANCE = 2e-3  # above fp32 rounding, and below the error of an fp16 KV cache

both_kinds = pytest.mark.parametrize("kind", ["llama", "t5"])


def list_distinct_precisions(name):
    """One name for each scheme: names with the same meaning are aliases."""
    meanings = load_engine_class(ENGINES[name]).precisions
    precisions = reversed(MATRIX["engines"][name]["cpu_precisions"])
    return list({meanings.get(precision): precision for precision in precisions}.values())


class Subject:
    """One engine, with each artifact exported once and each setup loaded once."""

    def __init__(self, name, references, directory):
        self.name, self.references, self.directory = name, references, directory
        self.engine_class = load_engine_class(ENGINES[name])
        self.support = MATRIX["engines"][name]
        self.artifact = functools.cache(self._export)
        self.loaded = functools.cache(self._load)

    def make_setup(self, kind="llama", precision="fp32", **settings):
        calibration = Calibration(MIXED, min_top1=0.7) if precision == TUNED else None
        return Setup(self.references(kind).info, precision, calibration=calibration, **settings)

    def select_kind(self, precision):
        """The Llama, unless only an encoder-decoder model can have this precision."""
        return (
            "t5"
            if get_unsupported_reason(self.engine_class, self.make_setup("llama", precision))
            else "llama"
        )

    def _export(self, kind, precision):
        source, target = self.references(kind).directory, self.directory / f"{kind}-{precision}"
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        exported = export_model(
            ENGINES[self.name], source, target, self.make_setup(kind, precision)
        )
        return (target if any(target.iterdir()) else source), exported

    def _load(self, kind, role):
        engine = self.engine_class()
        engine.load(self.artifact(kind, "fp32")[0], self.make_setup(kind, role=role))
        return engine

    def load_engine(self, kind="llama", decoding=None, batch_size=1, role="plain"):
        setup = self.make_setup(kind, role=role)
        reason = get_unsupported_reason(self.engine_class, setup, decoding, batch_size)
        decoding = decoding or GREEDY
        uses = {
            "encoder_decoder": kind == "t5",
            "session": role != "plain",
            "batch": batch_size > 1,
            "beams": decoding.num_beams > 1,
            "sampling": decoding.temperature > 0,
            "repetition_penalty": decoding.repetition_penalty != 1,
            "force_length": decoding.force_length,
            "logprobs": decoding.logprobs,
        }
        used = {feature for feature, is_used in uses.items() if is_used}
        is_refused = any(used >= set(features) for features in self.support["refuses"])
        assert bool(reason) == is_refused, reason or f"support_matrix.yaml refuses {used}"
        if reason:
            pytest.skip(reason)
        return self.loaded(kind, role)

    def require_feature(self, feature):
        if [feature] in self.support["refuses"]:
            pytest.skip(f"support_matrix.yaml excludes {feature}")

    def generate_batch(self, prompts, decoding, kind="llama", mark=ignore_mark):
        engine = self.load_engine(kind, decoding, len(prompts))
        given = [list(prompt) for prompt in prompts]
        rows = engine.generate(given, decoding, mark)
        assert given == prompts, "the engine changed its prompts"
        assert len(rows) == len(prompts)
        assert all(type(token) is int for row in rows for token in row)
        return [self.references(kind).truncate_at_eos(row) for row in rows]

    def generate_each(self, prompts, decoding, kind="llama"):
        return [self.generate_batch([prompt], decoding, kind)[0] for prompt in prompts]

    def make_damaged_copies(self):
        artifact = self.artifact("llama", "fp32")[0]
        files = [path for path in artifact.rglob("*") if path.is_file()]
        weights = max(files, key=lambda path: path.stat().st_size)
        damages = {"truncated": weights.read_bytes()[: weights.stat().st_size // 2]}
        if weights.suffix == ".safetensors":
            tensors = safetensors.numpy.load_file(weights)
            damages["missing"] = safetensors.numpy.save(dict(sorted(tensors.items())[:-1]))
            damages["unexpected"] = safetensors.numpy.save(tensors | {"extra": np.ones(4, "f4")})
        for damage, content in damages.items():
            copy = shutil.copytree(artifact, self.directory / damage, dirs_exist_ok=True)
            (copy / weights.relative_to(artifact)).write_bytes(content)
            yield copy

    @functools.cached_property
    def fresh_process(self):
        kinds = {
            precision: self.select_kind(precision)
            for precision in list_distinct_precisions(self.name)
        }
        job = {
            "name": ENGINES[self.name],
            "artifacts": {
                precision: (self.artifact(kind, precision)[0], self.make_setup(kind, precision))
                for precision, kind in kinds.items()
            },
            "damaged": list(self.make_damaged_copies()),
            "prompts": MIXED,
            "long_prompt": make_prompts([CONTEXT - 8])[0],
        }
        job_file, report = self.directory / "job.pickle", self.directory / "report.json"
        job_file.write_bytes(pickle.dumps(job))
        report.write_text("{}")
        command = [sys.executable, conformance_process.__file__, job_file, report]
        command += engine_environments.get_site_packages(ENGINES[self.name])
        environment = os.environ | build_engine_variables(threads=2)
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        return json.loads(report.read_text()), f"exit {done.returncode}: {done.stderr[-3000:]}"

    def get_finding(self, key):
        found, ending = self.fresh_process
        assert key in found, ending
        return found[key]


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    import torch

    torch.set_num_threads(1)
    return functools.cache(
        lambda kind: conformance_models.build_reference(tmp_path_factory.mktemp(kind), kind)
    )


@pytest.fixture(scope="module")
def subjects(references, tmp_path_factory):
    @functools.cache
    def create_subject(name):
        if name in BUILT_IN:
            engine_environments.make_importable(name)
        return Subject(name, references, tmp_path_factory.mktemp(name))

    return create_subject


@pytest.fixture(params=ENGINES)
def subject(request, subjects):
    return subjects(request.param)


def test_the_declarations_equal_the_support_matrix(subject):
    absent = {features[0] for features in subject.support["refuses"] if len(features) == 1}
    assert subject.engine_class.features == FEATURES.keys() - absent
    runnable = {
        precision
        for precision in subject.engine_class.precisions
        if not get_unsupported_reason(
            subject.engine_class, subject.make_setup(subject.select_kind(precision), precision)
        )
    }
    assert runnable == set(subject.support["cpu_precisions"])


@both_kinds
def test_the_models_can_expose_a_fault(references, kind):
    reference = references(kind)
    greedy = reference.generate(MIXED, GREEDY)
    for rows in (greedy, reference.generate(EVEN, GREEDY)):
        assert len({len(row) for row in rows}) >= 3, "rows must end at different times"
    assert any(row[-1] not in reference.info.eos_ids for row in greedy)
    assert len({token for row in greedy for token in row}) > 20
    beams = Decoding(16, num_beams=4)
    early = reference.generate(MIXED, beams)
    assert early != greedy
    assert early != reference.generate(MIXED, beams, early_stopping=False)


@both_kinds
def test_fp32_equals_transformers(subject, references, kind):
    assert subject.generate_each(MIXED, GREEDY, kind) == references(kind).generate(MIXED, GREEDY)


@both_kinds
@pytest.mark.parametrize("count", [1, 2, 16])
def test_a_forced_length_is_exact(subject, references, kind, count):
    decoding = Decoding(count, force_length=True)
    rows = subject.generate_each(MIXED[:4], decoding, kind)
    assert [len(row) for row in rows] == [count] * 4
    assert rows == references(kind).generate(MIXED[:4], decoding)


@both_kinds
def test_end_of_sequence_is_counted_at_the_limit_and_not_invented_before(subject, references, kind):
    rows = references(kind).generate(MIXED, GREEDY)
    prompt, row = next((p, row) for p, row in zip(MIXED, rows, strict=True) if 1 < len(row) < 16)
    for limit in (len(row) - 1, len(row), len(row) + 1):
        assert subject.generate_batch([prompt], Decoding(limit), kind) == [row[:limit]]


def test_the_first_token_may_end_the_sequence(subject, references):
    rows = references("llama").generate(MIXED, GREEDY)
    prompt, row = next((p, row) for p, row in zip(MIXED, rows, strict=True) if len(row) < 16)
    assert subject.generate_batch([prompt + row[:-1]], GREEDY) == [row[-1:]]


def test_generation_stops_at_end_of_sequence(subject, references):
    row = min(references("llama").generate(MIXED, GREEDY), key=len)
    prompt = MIXED[references("llama").generate(MIXED, GREEDY).index(row)]
    untruncated = subject.load_engine().generate([prompt], Decoding(200), ignore_mark)[0]
    assert len(untruncated) <= len(row) + 1


@both_kinds
@pytest.mark.parametrize("prompts", [EVEN, MIXED], ids=["even", "mixed"])
@pytest.mark.parametrize("decoding", [GREEDY, FORCED], ids=["free", "forced"])
def test_a_batch_equals_its_single_prompts(subject, references, kind, prompts, decoding):
    assert subject.generate_batch(prompts, decoding, kind) == references(kind).generate(
        prompts, decoding
    )


@pytest.mark.parametrize("shape", ["single", "even", "mixed"])
def test_a_prompt_may_hold_the_padding_id_which_also_ends_sequences(subject, references, shape):
    reference = references("llama")
    pad = reference.info.pad_id
    assert pad in reference.info.eos_ids
    a, b, c = (MIXED if shape == "mixed" else EVEN)[:3]
    prompts = [[*a, pad, pad], [pad, *b, pad], [*c[:4], pad, *c[4:], 5]]
    generate = subject.generate_each if shape == "single" else subject.generate_batch
    assert generate(prompts, GREEDY) == reference.generate(prompts, GREEDY)


def test_the_whole_context_is_usable(subject, references):
    prompts = make_prompts([CONTEXT - 16])
    assert subject.generate_batch(prompts, FORCED) == references("llama").generate(prompts, FORCED)


@both_kinds
@pytest.mark.parametrize("shape", ["single", "even", "mixed"])
def test_beams_equal_transformers_with_early_stopping(subject, references, kind, shape):
    decoding, prompts = Decoding(16, num_beams=4), EVEN if shape == "even" else MIXED
    generate = subject.generate_each if shape == "single" else subject.generate_batch
    assert generate(prompts, decoding, kind) == references(kind).generate(prompts, decoding)


@both_kinds
def test_beams_keep_a_forced_length(subject, references, kind):
    decoding = replace(FORCED, num_beams=4)
    assert subject.generate_each(EVEN, decoding, kind) == references(kind).generate(EVEN, decoding)


@both_kinds
def test_the_repetition_penalty_equals_transformers(subject, references, kind):
    reference, prompts = references(kind), make_prompts([150, 120, 90])
    decoding = Decoding(32, force_length=True, repetition_penalty=1.8)
    expected = reference.generate(prompts, decoding)
    assert expected != reference.generate(prompts, decoding, repetition_penalty=1.0)
    assert subject.generate_each(prompts, decoding, kind) == expected


@both_kinds
def test_the_models_generation_config_has_no_effect(subject, references, kind):
    reference = references(kind)
    saved = json.loads((reference.directory / "generation_config.json").read_text())
    assert saved.items() >= CONFLICTING_SETTINGS.items()
    expected = reference.generate(EVEN, GREEDY)
    assert any(
        token in CONFLICTING_SETTINGS["suppress_tokens"] for row in expected for token in row
    )
    assert subject.generate_each(EVEN, GREEDY, kind) == expected


@both_kinds
def test_sampling_follows_its_seed(subject, kind):
    first = subject.generate_batch(EVEN[:1], SAMPLED, kind)
    assert len(first[0]) == SAMPLED.max_new_tokens
    assert subject.generate_batch(EVEN[:1], replace(SAMPLED, seed=8), kind) != first
    assert subject.generate_batch(EVEN[:1], SAMPLED, kind) == first
    zero = replace(SAMPLED, seed=0)  # which some libraries take for "no seed"
    assert subject.generate_batch(EVEN[:1], zero, kind) == subject.generate_batch(
        EVEN[:1], zero, kind
    )


@both_kinds
def test_identical_rows_are_sampled_apart(subject, kind):
    rows = subject.generate_batch(EVEN[:1] * 4, SAMPLED, kind)
    assert len({tuple(row) for row in rows}) == 4
    assert subject.generate_batch(EVEN[:1] * 4, SAMPLED, kind) == rows


def sample_steps(subject, reference, **settings):
    """Of 128 sampled tokens: the reference's probabilities, and which tokens beat the choice."""
    decoding = replace(SAMPLED, max_new_tokens=128, **settings)
    (row,) = subject.generate_batch(EVEN[:1], decoding)
    assert len(row) == 128
    logits = reference.compute_logits(EVEN[0], row[:-1]).astype(float) / decoding.temperature
    logits[:, reference.info.eos_ids] = -np.inf
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    return probabilities, probabilities > probabilities[np.arange(128), row][:, None]


@pytest.mark.parametrize("temperature", [0.6, 1.5])
def test_sampling_draws_from_the_whole_distribution(subject, references, temperature):
    probabilities, better = sample_steps(subject, references("llama"), temperature=temperature)
    chosen = np.where(better, 0, probabilities).max(axis=1)
    quantile = (probabilities * better).sum(axis=1) + chosen / 2  # mean 1/2, variance under 1/12
    assert quantile.mean() == pytest.approx(0.5, abs=4 / np.sqrt(12 * 128))
    if temperature > 1:
        assert (better.sum(axis=1) >= 50).sum() > 20, "a hidden top_k"


def test_top_k_and_top_p_truncate_the_distribution(subject, references):
    _, better = sample_steps(subject, references("llama"), top_k=5)
    assert better.sum(axis=1).max() == 4
    probabilities, better = sample_steps(subject, references("llama"), top_p=0.6, temperature=1.5)
    assert 0.5 < (probabilities * better).sum(axis=1).max() < 0.601


@both_kinds
@pytest.mark.parametrize("prompts", [MIXED[:1], MIXED[2:3], MIXED], ids=["one", "other", "batch"])
@pytest.mark.parametrize("decoding", [GREEDY, FORCED, Decoding(1)], ids=["free", "forced", "first"])
def test_each_token_is_marked_once(subject, kind, prompts, decoding):
    subject.require_feature("token_times")
    times = [[] for _ in prompts]

    def mark(row=None, tokens=1, at=None):
        for marked in times if row is None else [times[row]]:
            marked += [time.perf_counter() if at is None else at] * tokens

    start = time.perf_counter()
    rows = subject.generate_batch(prompts, decoding, kind, mark)
    end = time.perf_counter()
    longest = max(map(len, rows))
    for row, marked in zip(rows, times, strict=True):
        assert len(row) <= len(marked) <= longest  # a finished row may be marked with its batch
        assert [start, *marked, end] == sorted([start, *marked, end])
        assert len(set(marked[: len(row)])) == len(row), "tokens were marked after the fact"


def test_a_repeated_prompt_is_computed_again(subject):
    """A cached prefix changes no output, so this counts CPU time, which other load leaves alone."""
    engine = subject.load_engine()

    def measure_cpu_seconds(prompt):
        start = time.process_time()
        engine.generate([prompt], Decoding(1), ignore_mark)
        return time.process_time() - start

    prompts = make_prompts([CONTEXT - 8] * 7, seed=2)
    fresh, repeated = np.median(
        [(measure_cpu_seconds(p), measure_cpu_seconds(p)) for p in prompts], axis=0
    )
    short = np.median([measure_cpu_seconds(prompt[-8:]) for prompt in prompts])
    assert repeated > (short + fresh) / 2


@both_kinds
def test_forced_logits_equal_transformers(subject, references, kind):
    subject.require_feature("logits")
    prompt, continuation = MIXED[2], [*MIXED[0], *references(kind).info.eos_ids, 5, 6]
    steps = [
        np.array(step) for step in subject.load_engine(kind).forced_logits(prompt, continuation)
    ]
    expected = references(kind).compute_logits(prompt, continuation[:-1])
    np.testing.assert_allclose(np.stack(steps), expected, atol=LOGIT_TOLERANCE)


@both_kinds
@pytest.mark.parametrize("role", ["target", "draft"])
def test_a_session_appends_and_rewinds(subject, references, kind, role):
    reference, prompt = references(kind), MIXED[2]
    eos = reference.info.eos_ids[0]
    engine = subject.load_engine(kind, role=role)
    script = [
        (0, [11]),
        (0, [12, 13, 14, 15]),
        (3, [16, eos]),
        (2, [eos]),
        (0, [17]),
        (4, [18] * 9),
    ]
    for _ in range(2):  # the second session must not see the first
        session, kept = engine.session(prompt, 9), []
        np.testing.assert_allclose(
            session.logits(), reference.compute_logits(prompt), atol=LOGIT_TOLERANCE
        )
        for forgotten, tokens in script:
            if forgotten:
                session.rewind(forgotten)
            session.append(tokens)
            kept = kept[: len(kept) - forgotten] + tokens
            for count in {1, len(tokens) if role == "target" else 1}:
                expected = reference.compute_logits(prompt, kept)[-count:]
                np.testing.assert_allclose(session.logits(count), expected, atol=LOGIT_TOLERANCE)


@pytest.mark.parametrize(
    ("name", "precision"),
    [(name, precision) for name in ENGINES for precision in list_distinct_precisions(name)],
)
def test_a_precision_is_close_to_the_source_in_a_fresh_process(
    subjects, references, name, precision
):
    subject = subjects(name)
    kind = subject.select_kind(precision)
    _, exported = subject.artifact(kind, precision)
    if precision.startswith(("int", "q", TUNED)):
        assert exported.scheme
        assert exported.promised_share >= (0.5 if kind == "llama" else 0.1)
        assert 0.9 * exported.promised_share <= exported.quantized_share <= 1
    elif exported:
        assert not exported.quantized_share
    rows = subject.get_finding(precision)
    assert [len(row) for row in rows] == [4] * len(MIXED)
    logits = [
        references(kind).compute_logits(p, row[:-1]) for p, row in zip(MIXED, rows, strict=True)
    ]
    ranks = [
        (step > step[token]).sum()
        for steps, row in zip(logits, rows, strict=True)
        for step, token in zip(steps, row, strict=True)
    ]
    assert np.median(ranks) <= 5, "unrelated to the source model, where chance gives 256"


def test_no_other_engine_is_imported(subject):
    foreign = set(LIBRARIES.values()) - {LIBRARIES.get(subject.name)}
    assert not foreign & set(subject.get_finding("modules"))


def test_the_thread_count_is_obeyed(subject):
    shares, _ = subject.get_finding("threads=1")
    assert shares[0] > 0.8
    shares, settings = subject.get_finding("threads=2")
    assert sum(shares[:2]) > 0.8
    read_back = [str(value) for key, value in settings.items() if "thread" in key.lower()]
    assert shares[0] < 0.95 or "2" in read_back  # under load, one worker may take all the work


def test_a_damaged_artifact_is_refused(subject):
    refusals = subject.get_finding("refusals")
    assert refusals and all(refusals.values()), refusals


@both_kinds
def test_the_snippet_gives_the_same_tokens(subject, references, kind):
    subject.load_engine(kind)
    code = subject.engine_class.snippet(subject.artifact(kind, "fp32")[0], subject.make_setup(kind))
    assert bool(code) == (kind in subject.support["snippets"])
    if not code:
        return
    assert "import gensweep" not in code and "from gensweep" not in code
    reference = references(kind)
    for prompt, expected in zip(EVEN[:2], reference.generate(EVEN[:2], Decoding(32)), strict=True):
        names = {"ids": list(prompt)}
        exec(code, names)
        tokens = reference.truncate_at_eos([int(token) for token in names["new_ids"]])
        ended = expected[-1] in reference.info.eos_ids
        assert tokens == expected or (ended and tokens == expected[:-1])


@both_kinds
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1.0, "force_length": True},
        {"temperature": 1.0, "top_k": 20, "top_p": 0.9},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "force_length": True},
    ],
    ids=lambda settings: "-".join(f"{key}={value}" for key, value in settings.items()),
)
def test_logprobs_are_those_of_transformers_before_truncation(subject, kind, settings):
    import torch

    decoding, reference = Decoding(12, logprobs=True, **settings), subject.references(kind)
    prompts = MIXED[:1] if (subject.name, kind) == ("llamacpp", "t5") else MIXED
    outputs = subject.generate_batch(prompts, decoding, kind)
    rows = subject.load_engine(kind).read_logprobs()
    for prompt, output, actual in zip(prompts, outputs, rows, strict=True):
        scores = torch.tensor(reference.compute_logits(prompt, output)) / (
            decoding.temperature or 1
        )
        if decoding.force_length:
            scores[:, list(reference.info.eos_ids)] = -torch.inf
        expected = scores.log_softmax(1)[range(len(output)), output].tolist()
        assert actual[: len(output)] == pytest.approx(expected, abs=2 * LOGIT_TOLERANCE)
    assert subject.generate_batch(prompts, replace(decoding, logprobs=False), kind) == outputs
