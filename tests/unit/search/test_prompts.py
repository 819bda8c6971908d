"""The halves of the user's prompts."""

import json

import pytest

from gensweep.config.dataset import Dataset
from gensweep.core.errors import UserError
from gensweep.data.sampling import sample_dataset
from gensweep.search.prompts import split_prompts

TOOL = {"type": "function", "function": {"name": "get_weather", "parameters": {}}}
CALL = {"type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
ROWS = [
    *({"messages": [{"role": "user", "content": f"Café\u2028{n % 5}"}]} for n in range(15)),
    {"system": "Be brief.", "messages": [{"role": "user", "content": "[1, 2]"}]},
    {
        "tools": [TOOL],
        "messages": [
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "content": "Rain"},
            {"role": "assistant", "content": "It rains."},
        ],
    },
]


def read_prompts(file):
    return [json.dumps([r.messages, r.tools]) for r in sample_dataset(Dataset(path=file)).records]


def test_the_halves_hold_each_distinct_prompt_once_and_unchanged(tmp_path):
    original = tmp_path / "all.jsonl"
    original.write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
    split = split_prompts(Dataset(path=original))
    (tmp_path / "search.jsonl").write_bytes(split.search)
    (tmp_path / "held_out.jsonl").write_bytes(split.held_out)

    search, held_out = (read_prompts(tmp_path / f"{n}.jsonl") for n in ("search", "held_out"))
    assert (len(search), len(held_out)) == (3, 4)
    assert sorted(search + held_out) == sorted(set(read_prompts(original)))
    assert split == split_prompts(Dataset(path=original))


def test_one_distinct_prompt_is_refused(tmp_path):
    (tmp_path / "same.txt").write_text("Hello\nHello\n")
    with pytest.raises(UserError, match=r"same\.txt has one distinct prompt"):
        split_prompts(Dataset(path=tmp_path / "same.txt", per_line=True))
