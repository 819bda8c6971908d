import json
import subprocess
import sys
from itertools import islice

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from gensweep.config.dataset import Dataset
from gensweep.core.errors import UserError
from gensweep.core.passages import iterate_passages
from gensweep.data import builtin
from gensweep.data.sampling import MAX_UNSAMPLED, check_dataset, list_input_files, sample_dataset
from locations import ROOT


def make_turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


@pytest.fixture
def read(tmp_path):
    def sample(*rows, **keys):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return sample_dataset(Dataset(path=path, **keys))

    return sample


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(total=st.integers(1, 600), size=st.integers(1, 300), seed=st.integers(0, 2**31 - 1))
def test_draw_is_numpys_choice_over_usable_records(total, size, seed):
    prompts = [text for index in range(total) for text in (str(index), " ")]
    sample = sample_dataset(Dataset(prompts=prompts, sample=size, seed=seed))
    expected = range(total)
    if total > size:
        expected = numpy.random.default_rng(seed).choice(total, size=size, replace=False)
    assert [(r.id, r.messages[0]["content"]) for r in sample.records] == [
        (2 * index, str(index)) for index in expected
    ]
    assert (sample.total, sample.skipped) == (total, {"empty prompt": total})
    assert len({r.id for r in sample.records + sample.spare}) == min(total, size + 256)
    assert len(sample.spare) == min(256, max(0, total - size))


def test_many_prompts_need_sample():
    prompts = ["a"] * (MAX_UNSAMPLED + 1)
    with pytest.raises(UserError, match=r"more than 10,000.*sample:"):
        sample_dataset(Dataset(prompts=prompts))
    assert len(sample_dataset(Dataset(prompts=prompts, sample=3)).records) == 3


def test_planning_imports_nothing_heavy():
    code = (
        "import sys; from gensweep.data.sampling import *;"
        "check_dataset(Dataset(prompts=['a', 'b'], sample=1));"
        "print({'numpy', 'pyarrow', 'datasets', 'sacrebleu'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("row", "keys", "prompt", "reference"),
    [
        ({" Question ": "q", "ANSWER": 4}, {}, "q", "4"),
        ({"text": "q", "label": 1}, {}, "q", None),
        ({"input": "q", "target": "a"}, {}, "q", "a"),
        ({"instruction": "do", "input": "this", "output": "a"}, {}, "do\n\nthis", "a"),
        ({"instruction": "do", "context": "", "response": "a"}, {}, "do", "a"),
        ({"question": "q", "context": "c", "answer": "a"}, {}, "c\n\nq", "a"),
        ({"question": "q", "context": ["c", "d"]}, {}, "c\n\nd\n\nq", None),
        ({"question": "q", "context": {"n": 1}}, {}, '{"n": 1}\n\nq', None),
        ({"question": "q", "context": "c"}, {"reference": "context"}, "q", "c"),
        ({"question": "q", "context": "c", "system": "s"}, {"template": "{question}"}, "q", None),
        ({"prompt": "q", "system": "", "tools": ["hammer"]}, {}, "q", None),
        ({"turns": ["q", "more"], "reference": ["a", "b"]}, {}, "q", "a"),
        ({"prompt": "q", "answer": "a"}, {"reference": False}, "q", None),
        (
            {"prompt": "p", "text": "q", "gold": "a"},
            {"field": "Text", "reference": "gold"},
            "q",
            "a",
        ),
        ({"query": "q"}, {"field": "query"}, "q", None),
        ({"x": {"y": "q"}, "z": [{"t": "a"}]}, {"field": "x.y", "reference": "z.0.t"}, "q", "a"),
        ({"a": "{b}", "b": 7}, {"template": "{{{a}}} {b}"}, "{{b}} 7", None),
        (
            {"prompt": make_turns(("user", "q")), "completion": make_turns(("assistant", "a"))},
            {},
            "q",
            "a",
        ),
        ({"messages": json.dumps(make_turns(("user", "q"), ("assistant", "a")))}, {}, "q", "a"),
        ({"messages": make_turns(("user", [{"type": "text", "text": "q"}]))}, {}, "q", None),
    ],
)
def test_layouts(read, row, keys, prompt, reference):
    sample = read(row, **keys)
    assert sample.records[0].messages == make_turns(("user", prompt))
    assert sample.records[0].reference == reference
    assert sample.metric == ("chrf" if reference else None)


def test_an_instructions_input_may_first_appear_late(read):
    sample = read(*[{"instruction": "do"}] * 300, {"instruction": "do", "input": "this"})
    assert sample.records[-1].messages == make_turns(("user", "do\n\nthis"))


def test_conversations_keep_roles_and_lose_the_final_answer(read):
    said = [("human", "q1"), ("gpt", "a1"), ("human", "q2"), ("gpt", "a2")]
    row = {"system": "s", "conversations": [{"from": who, "value": text} for who, text in said]}
    (record,) = read(row).records
    assert record.messages == make_turns(
        ("system", "s"), ("user", "q1"), ("assistant", "a1"), ("user", "q2")
    )
    assert record.reference == "a2"


def test_system_messages(read, tmp_path):
    rows = [
        {"prompt": "q", "System Prompt": "own"},
        {"prompt": make_turns(("system", "own"), ("user", "q"))},
        {"prompt": "q"},
    ]
    own, plain = make_turns(("system", "own"), ("user", "q")), make_turns(("user", "q"))
    sample = read(*rows)
    assert [record.messages for record in sample.records] == [own, own, plain]
    assert sample.field == "system_prompt + prompt"
    file = tmp_path / "system.txt"
    file.write_bytes("Réponds.\r\n".encode("utf-8-sig"))
    for keys in ({"system": "Réponds."}, {"system_file": file}):
        messages = [record.messages for record in read(*rows, **keys).records]
        assert messages == [make_turns(("system", "Réponds."), ("user", "q"))] * 3
    dataset = Dataset(prompts=["q"], system_file=file)
    assert list_input_files(dataset) == [file]
    assert dataset.dump_portable_settings() == {"prompts": ["q"]}
    file.write_text("\n")
    with pytest.raises(UserError, match=r"system\.txt is empty"):
        check_dataset(dataset)


FUNCTION = {"name": "tide", "parameters": {"properties": {"day": {"minimum": 1, "default": None}}}}
CALL = {"name": "tide", "arguments": {"day": 2, "height": 2.5}}
LOGGED_CALL = {**CALL, "arguments": json.dumps(CALL["arguments"])}


@pytest.mark.parametrize(
    ("tools", "call", "result"),
    [
        (
            {"tools": [{"type": "function", "function": FUNCTION}]},
            {"role": "assistant", "tool_calls": [{"type": "function", "function": LOGGED_CALL}]},
            {"role": "tool", "content": "noon"},
        ),
        (
            {"functions": [FUNCTION]},
            {"role": "assistant", "content": None, "function_call": LOGGED_CALL},
            {"role": "function", "content": "noon"},
        ),
        (
            {"tools": json.dumps([FUNCTION])},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "noon"},
        ),
    ],
    ids=["openai", "openai-functions", "sharegpt"],
)
def test_tools_take_the_form_of_chat_templates(read, tools, call, result):
    question, answer = make_turns(("user", "q"), ("assistant", "a"))
    answered, called = read(
        {**tools, "messages": [question, call, result, answer]},
        {**tools, "messages": [question, call]},
    ).records
    assert answered.tools == called.tools == [{"type": "function", "function": FUNCTION}]
    assert answered.messages == [
        question,
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": CALL}],
        },
        {"role": "tool", "content": "noon"},
    ]
    assert answered.reference == "a"
    assert (called.messages, json.loads(called.reference)) == ([question], CALL)


def test_tool_call_ids_are_kept(read):
    messages = [
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": "", "tool_calls": [{"id": "c1", "function": CALL}]},
        {"role": "tool", "content": "", "tool_call_id": "c1", "name": "tide"},
    ]
    assert read({"messages": messages}).records[0].messages == messages


def test_unusable_records_are_counted_by_reason(read):
    sample = read(
        {"messages": make_turns(("system", "s"), ("assistant", "a"))},
        {"messages": make_turns(("narrator", "t"), ("user", "q"))},
        {"messages": make_turns(("user", [{"type": "image_url"}]))},
        {"messages": make_turns(("user", "\ud83d"))},
        {"messages": make_turns(("user", " "))},
        {"messages": None},
        {"other": 1},
        {"messages": make_turns(("user", "q"))},
    )
    assert [record.id for record in sample.records] == [7]
    assert sample.skipped == {
        "no user turn": 1,
        "a turn's role is not system, user, assistant or tool": 1,
        "a turn is not text": 1,
        "broken Unicode escape": 1,
        "empty prompt": 1,
        "no text in messages": 2,
    }


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"prompt": "a", "text": "b"}, {}, "could be the prompt: prompt, text"),
        ({"body": "a"}, {}, "The fields are: body"),
        ({"body": "a"}, {"field": "bdy"}, "Did you mean 'body'"),
        ({"body": "a"}, {"template": "{bdy}"}, "Did you mean 'body'"),
        ({"body": "a"}, {"template": "{body.__class__}"}, "do not have"),
        ({"body": "a"}, {"template": '{body} as {"a": 1}'}, "braces that name no field"),
        ({"body": "a"}, {"template": "{body"}, "a brace of the prompt"),
        ({"body": "a"}, {"template": "body"}, "names no field"),
        ({"prompt": "a", "gold": "b"}, {"reference": "gld"}, "Did you mean 'gold'"),
        ({"prompt": "a"}, {"metric": "exact_match"}, "no record has a reference"),
        ({"prompt": "a", "answer": "b"}, {"metric": "final_number"}, "holds a number"),
        ({"prompt": "a", "answer": "b"}, {"metric": "json_match"}, "holds JSON"),
        ({"prompt": "a"}, {"sheet": "data"}, "only to .xlsx"),
        ({"prompt": "a"}, {"records": "data"}, "only to .json"),
    ],
)
def test_settings_that_do_not_fit(read, row, keys, message):
    with pytest.raises(UserError, match=message):
        read(row, **keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"split": "test"},
        {"per_line": True},
        {"metric": "sql_execution"},
        {"hub": "a/b"},
        {"sheet": "a"},
        {"system": "a", "system_file": "b"},
        {"metric": "labels"},
        {"metric": "mine.py"},
    ],
)
def test_contradictory_keys(keys):
    with pytest.raises(ValidationError, match=next(iter(keys))):
        Dataset(prompts=["a"], **keys)


def test_default_prompt_set():
    dataset = Dataset(path=ROOT / "prompts.jsonl")
    check_dataset(dataset)
    words = [len(r.messages[0]["content"].split()) for r in sample_dataset(dataset).records]
    assert len(words) == 12
    assert all(20 <= count <= 90 for count in words)


def test_builtin_prompts_are_distinct_from_each_other_and_from_datasets():
    records = builtin.load_prompts()
    assert len({r.messages[0]["content"] for r in records}) == len({r.id for r in records}) == 96
    assert max(record.id for record in records) < 0


def test_passages_do_not_repeat():
    passages = list(iterate_passages())
    assert len(set(passages)) == len(passages)
    assert sum(len(passage.split()) for passage in passages) > 40_000
    words = list(islice((word for passage in passages for word in passage.split()), 2500))
    runs = list(zip(*(words[start:] for start in range(5)), strict=False))
    assert len(set(runs)) == len(runs)
