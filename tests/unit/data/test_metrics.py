import json
import sys

import pytest

from gensweep.config.dataset import Dataset
from gensweep.core.errors import UserError
from gensweep.data.metrics.reasoning import is_reasoning_unfinished
from gensweep.data.metrics.task import compute_task_scores
from gensweep.data.record import Record
from gensweep.data.sampling import MAX_LABELS, check_dataset, list_input_files, sample_dataset

TICKETS = ["billing", "technical", "account", "account_closure"]


def score(metric, reference, output, labels=None):
    record = Record(0, [{"role": "user", "content": "q"}], reference, labels=labels)
    return compute_task_scores(metric, [(record, output)])[0]


@pytest.fixture
def write_dataset(tmp_path):
    def write(rows, **keys):
        (tmp_path / "a.json").write_text(json.dumps(rows))
        return Dataset.model_validate({"path": "a.json", **keys}, context={"directory": tmp_path})

    return write


def test_exact_match_ignores_only_outer_whitespace():
    outputs = [" Paris\n", "paris", "Paris.", ""]
    assert [score("exact_match", "Paris", output) for output in outputs] == [1, 0, 0, 0]


def test_chrf():
    assert [score("chrf", "the cat", output) for output in ("the cat", "xyz", "")] == [1, 0, 0]
    # Precision is 1; recall is 2/3 for characters and 1/2 for pairs; beta is 2.
    recall = (2 / 3 + 1 / 2) / 2
    assert score("chrf", "abc", "ab") == pytest.approx(5 * recall / (4 + recall))


@pytest.mark.parametrize("metric", ["exact_match", "chrf", "sql_execution"])
def test_no_reference_is_no_score(metric):
    assert score(metric, None, "text") is None


@pytest.mark.parametrize(
    ("labels", "output", "named"),
    [
        (TICKETS, " Billing.\n", "billing"),
        (TICKETS, "Category: **TECHNICAL**", "technical"),
        (TICKETS, "This is about account closure", "account_closure"),
        (TICKETS, "Sure!\nIt is billing. The account was charged.", "billing"),
        (TICKETS, "billing\n\nTicket: Wi-Fi is down\nCategory: technical", "billing"),
        (TICKETS, "Billing, because the account was charged", "billing"),
        (TICKETS, "Not billing but technical", "technical"),
        (TICKETS, "billing, technical or account", None),
        (TICKETS, "billing or technical", None),
        (TICKETS, "It isn't billing", None),
        (TICKETS, "accounting", None),
        (TICKETS, "", None),
        (["spam", "not spam"], "This is not spam.", "not spam"),
        (list("ABCD"), "It is a close call, but (B)", "B"),
        (list("ABCD"), "A close call.", None),
        (list("ABCD"), "The answer is A", "A"),
        (list("ABCD"), "c", "C"),
        (["-1", "0", "1"], "Score: -1", "-1"),
        (["0", "1"], "10 or 0.5", None),
        (["C", "C++"], "It is C++.", "C++"),
        (["正面", "负面"], "这是正面的", "正面"),
    ],
)
def test_label(labels, output, named):
    scores = {label: score("label", label, output, labels) for label in labels}
    assert scores == {label: float(label == named) for label in labels}


def test_labels_come_from_the_whole_dataset(write_dataset):
    rows = [{"text": "q", "label": label} for label in TICKETS * 2]
    (record,) = sample_dataset(write_dataset(rows, metric="label", sample=1)).records
    assert record.labels == sorted(TICKETS)
    rows = [{"text": "q", "label": index} for index in range(MAX_LABELS + 1)]
    with pytest.raises(UserError, match="more than 1,000 different references"):
        sample_dataset(write_dataset(rows, metric="label"))


@pytest.mark.parametrize(
    ("reference", "output", "expected"),
    [
        ("9 * 2 = 18\n#### 18", "She makes $18.00.", 1),
        ("18", "18 eggs, less 3, is 15", 0),
        ("18", "#### 18\n\nQuestion: 3 + 4?\n#### 7", 1),
        ("18", "#### 1. Add them\nThat gives 18", 1),
        ("18", "The answer is 18 for 2 days.", 1),
        ("18", "**Answer:** 9 * 2 = 18", 1),
        ("1200", r"So \boxed{1{,}200} in 3 steps", 1),
        ("1,200", "1200", 1),
        ("1.2e3", "1,200.0", 1),
        ("-5", "It is −5", 1),
        ("-5", "a loss of -$5", 1),
        ("5", "-5", 0),
        ("5", "10-5", 1),
        ("0.5", r"\boxed{\frac{1}{2}}", 1),
        ("0.5", "about .5", 1),
        ("2,5", "2.5", 1),
        ("3", "1,2,3", 1),
        ("12345678901234567890", "12345678901234567891", 0),
        ("18", "eighteen", 0),
        ("none", "18", None),
    ],
)
def test_final_number(reference, output, expected):
    assert score("final_number", reference, output) == expected


def test_final_number_on_gsm8k(shared_data):
    dataset = Dataset(path=shared_data / "gsm8k" / "test.jsonl", metric="final_number")
    records = sample_dataset(dataset).records
    for suffix, expected in (("", 1), ("1", 0)):
        pairs = [(r, f"It is {r.reference.split('#### ')[1]}{suffix}.") for r in records]
        assert compute_task_scores("final_number", pairs) == [expected] * 1319


@pytest.mark.parametrize(
    ("reference", "output", "expected"),
    [
        ('{"a": 1, "b": [true]}', '{"b":[true],"a":1.0}', 1),
        ('{"a": "}"}', 'See [1]:\n```json\n{"a": "}"}\n```', 1),
        ('{"a": 1}', '<tool_call>\n{"a": 1}\n</tool_call>', 1),
        ('{"a": 1}', 'The 5" pipe: {"a": 1}', 1),
        ('{"a": 1}', '{"a": true}', 0),
        ('{"a": 1}', '{"a": "1"}', 0),
        ('{"a": 1}', '{"a": 1, "b": null}', 0),
        ('{"a": 1}', '{"a": 2} or {"a": 1}', 0),
        ('{"a": 1}', '{"cut": {"a": 1}, "b', 0),
        ('{"a": 1}', '[{"a": 1}, {"a": 2}]', 0),
        ('{"a": 1}', "{'a': 1}", 0),
        ("[1, 2]", "[2, 1]", 0),
        ("null", " null", 1),
        ("not JSON", "{}", None),
    ],
)
def test_json_match(reference, output, expected):
    assert score("json_match", reference, output) == expected


@pytest.mark.parametrize("value", [{"n": 2.5, "é": None}, [{"n": 1}, {"n": 2}], ["a", "b"]])
def test_a_json_reference_may_be_structured(write_dataset, value):
    dataset = write_dataset([{"prompt": "q", "answer": value}], metric="json_match")
    assert json.loads(sample_dataset(dataset).records[0].reference) == value


@pytest.mark.parametrize(
    ("metric", "answer", "other"),
    [
        ("exact_match", "Paris", "Lyon"),
        ("chrf", "Paris", "Lyon"),
        ("label", "billing", "account"),
        ("final_number", "18", r"\boxed{7}"),
        ("json_match", "[1]", "[2]"),
    ],
)
def test_the_answer_after_a_thinking_block_is_scored(metric, answer, other):
    record = Record(0, [], f"<think>{other}</think>{answer}", labels=TICKETS)
    cases = [
        ("assistant\n", f"<think>{other}</think>\n\n{answer}", 1),
        ("assistant\n<think>\n", f"{other}\n</think>\n\n{answer}", 1),
        ("assistant\n", f"[THINK]{other}[/THINK]{answer}", 1),
        ("assistant\n<think>\n\n</think>\n\n", answer, 1),
        ("What is <think>?\nassistant\n", answer, 1),
        ("assistant\n", f"\n<think>{answer}", 0),
        ("assistant\n<think>\n", answer, 0),
        ("assistant\n", f"<think>{answer}</think>\n\n", 0),
    ]
    prompts, outputs, expected = zip(*cases, strict=True)
    scores = compute_task_scores(metric, [(record, output) for output in outputs], prompts)
    assert scores == list(expected)
    assert list(map(is_reasoning_unfinished, prompts, outputs)) == [not one for one in expected]


def test_a_custom_metric_with_its_imports(write_dataset, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "shared_words", raising=False)
    (tmp_path / "shared_words.py").write_text(
        "def count(a, b): return len({*a.split()} & {*b.split()})"
    )
    (tmp_path / "mine.py").write_text(
        "def score(output, reference):\n"
        "    import shared_words\n"
        "    return shared_words.count(output, reference) / len(reference.split())\n"
    )
    dataset = write_dataset(
        [{"prompt": "q", "answer": "a b"}, {"prompt": "q"}], metric="mine.py:score"
    )
    sample = sample_dataset(dataset)
    pairs = [(record, "<think>b</think>a c d") for record in sample.records]
    assert compute_task_scores(sample.metric, pairs) == [0.5, None]
    names = [path.name for path in list_input_files(dataset)]
    assert names == ["a.json", "mine.py", "shared_words.py"]
    assert dataset.dump_portable_settings() == {"metric": "mine.py:score"}


def test_a_custom_metric_may_need_no_reference(write_dataset, tmp_path):
    (tmp_path / "mine.py").write_text("def score(output, prompt): return prompt in output")
    sample = sample_dataset(write_dataset(["q"], metric="mine.py:score"))
    pairs = [(sample.records[0], output) for output in ("q!", "a")]
    assert compute_task_scores(sample.metric, pairs) == [1, 0]


@pytest.mark.parametrize(
    "signature", ["a, b", "reference, a", "b=0, *, reference, output", "a, b, /, strict=True"]
)
def test_custom_metric_parameters(tmp_path, signature):
    (tmp_path / "mine.py").write_text(
        f"def score({signature}):\n"
        "    v = locals()\n"
        "    return (v.get('output', v.get('a')), v.get('reference', v.get('b'))) == ('o', 'r')"
    )
    assert score(f"{tmp_path}/mine.py:score", "r", "o") == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def scores(output): ...", "has no function 'score'. Did you mean 'scores'"),
        ("\nimport no_such_module", "line 2: importing it raised ModuleNotFoundError"),
        ("def score(:", "importing it raised SyntaxError"),
        ("def score(a, b, c): ...", r"has the parameters \(a, b, c\)"),
    ],
)
def test_a_faulty_custom_metric_is_found_before_the_sweep(write_dataset, tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=rf"mine\.py.*{message}"):
        check_dataset(write_dataset(["q"], metric="mine.py:score"))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("1 / 0", r"line 2: score\(\) on record 1 raised ZeroDivisionError"),
        ("85", "returned 85. Return a number from 0 to 1"),
        ("float('nan')", "returned nan"),
        ("'1'", "returned '1'"),
    ],
)
def test_a_custom_metric_that_fails_on_an_output(tmp_path, expression, message):
    (tmp_path / "mine.py").write_text(f"def score(output, reference):\n    return {expression}")
    with pytest.raises(UserError, match=rf"mine\.py.*{message}"):
        score(f"{tmp_path}/mine.py:score", "r", "o")
