import csv
import gzip
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gensweep.config.dataset import Dataset
from gensweep.core.errors import UserError
from gensweep.data.formats import hub, json_scanner, text
from gensweep.data.formats.text import MAX_RECORD_CHARS
from gensweep.data.sampling import check_dataset, list_input_files, sample_dataset

AWKWARD = ["NA", "007", "=1+1", 'Say "hi"; then,\nleave', "  café 你好\n"]
ROWS = [{"id": index, "prompt": prompt} for index, prompt in enumerate(AWKWARD)]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def list_texts(sample):
    return [record.messages[-1]["content"] for record in sample.records]


@pytest.fixture
def dataset(tmp_path):
    def write(name, content, **keys):
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return Dataset(path=tmp_path / name, **keys)

    return write


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSON_LINES),
        ("a.JSONL", "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n")),
        ("a.json", JSON_LINES),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps(AWKWARD)),
        ("a.json", json.dumps({"tags": ["x"], "prompts": AWKWARD})),
        ("a.json", json.dumps({"tags": ["x"], "set": {"cases": ROWS}, "version": 1})),
        ("a.json", json.dumps({"prompt": dict(enumerate(AWKWARD)), "id": {"0": 1}})),
        ("a.json", json.dumps({"id": [1, 2, 3, 4, 5], "prompt": AWKWARD})),
        ("a.json", json.dumps({f"q{row['id']}": row for row in ROWS})),
        ("a.jsonl", json.dumps(ROWS) + "\n"),
        ("a.jsonl", json.dumps(AWKWARD)),
        ("a.jsonl", JSON_LINES.replace("}\n{", "}\n\ufeff{")),
    ],
    ids=range(13),
)
def test_json_forms(dataset, name, content, suffix):
    assert list_texts(sample_dataset(dataset(name + suffix, content))) == AWKWARD


def test_several_lists_need_records(dataset):
    content = json.dumps({"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]})
    with pytest.raises(UserError, match=r"train, test.*records:"):
        check_dataset(dataset("a.json", content))
    with pytest.raises(UserError, match="Did you mean 'test'"):
        check_dataset(dataset("a.json", content, records="tset"))
    sample = sample_dataset(dataset("a.json", content, records="test"))
    assert (list_texts(sample), sample.field) == (["b"], "prompt (under test)")


TURNS = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "value",
    [
        {"messages": TURNS},
        {"messages": TURNS, "tools": [{"name": "f"}]},
        {"turns": ["Hello", "More"], "reference": ["a", "b"]},
        {"prompt": "Hello", "answer": ["a", "b"]},
        TURNS,
    ],
)
def test_a_record_that_holds_lists_is_one_record(dataset, name, value):
    assert list_texts(sample_dataset(dataset(name, json.dumps(value)))) == ["Hello"]


def test_json_and_json_lines_treat_values_alike(dataset):
    lines = [r'{"prompt": "cut \ud83d here"}', '{"prompt": "a", "answer": 2.50, "x": NaN}']
    sample = sample_dataset(dataset("a.json", f"[{','.join(lines)}]"))
    assert sample == sample_dataset(dataset("a.jsonl", "\n".join(lines)))
    assert [record.reference for record in sample.records] == ["2.50"]
    assert sample.skipped == {"broken Unicode escape": 1}


@pytest.mark.parametrize("chunk_chars", range(1, 24, 2))
def test_json_values_may_span_chunks(dataset, monkeypatch, chunk_chars):
    monkeypatch.setattr(json_scanner, "_CHUNK_CHARS", chunk_chars)
    rows = [*ROWS, {"prompt": "😀", "x": [True, None, -1.5e-30]}, 12345.678e100]
    content = json.dumps({"n": 1.25e-10, "data": rows}, indent=1)
    texts = list_texts(sample_dataset(dataset("a.json", content)))
    assert texts == [*AWKWARD, "😀", "1.2345678e+104"]
    line = content[: content.index("true")].count("\n") - 2  # where its record starts
    with pytest.raises(UserError, match=f"line {line}: not valid JSON"):
        sample_dataset(dataset("a.json", content.replace("true", "True")))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("depth", [200, 40_000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_nesting_limit(dataset, name, depth, opening, closing):
    with pytest.raises(UserError, match="line 1: a value is nested deeper than the limit of 100"):
        check_dataset(dataset(name, opening * depth + "1" + closing * depth))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("prompt", ["café", "€5", "Grüße aus Köln", "“naïve” – ½ cup", "plain"])
def test_encodings(dataset, encoding, prompt):
    content = f"id;prompt\r\n1;{prompt}\r\n".encode(encoding)
    assert list_texts(sample_dataset(dataset("a.csv", content))) == [prompt]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("offset", [-2, -1, 0, 1000])
def test_the_first_accent_may_come_late(dataset, encoding, offset):
    prompt = "# coding: cp1252\n".ljust(text._CHUNK_BYTES + offset, "a") + "€ for a café"
    assert list_texts(sample_dataset(dataset("a.txt.gz", prompt.encode(encoding)))) == [prompt]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from([*"aé©Ã你😀\x07\x85 ", "\x1b$B", "~{", "<meta charset=cp1252>", "x" * 99]),
        min_size=1,
    ).map("".join)
)
def test_valid_utf_8_is_never_misread(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "utf_8.txt"
    path.write_bytes(content.encode())
    assert text.read_text(path, "") == content


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    prompts=st.lists(st.text(' \n\t,;|"=0aé').filter(str.strip), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [["My prompts"]], [["Exported", "today"], []]]),
)
def test_tables_round_trip(tmp_path_factory, prompts, delimiter, encoding, quoting, title):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    with path.open("w", encoding=encoding, newline="") as stream:
        rows = [*title, ["ID", "Prompt "], *enumerate(prompts), ["", ""]]
        csv.writer(stream, delimiter=delimiter, quoting=quoting).writerows(rows)
    sample = sample_dataset(Dataset(path=path))
    assert (list_texts(sample), sample.skipped) == (prompts, {})


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "prompt\nNA\n007\n\n=1+1\nnull\n", ["NA", "007", "=1+1", "null"]),
        ("a.csv", 'id, prompt\n1, "a, b"\n', ["a, b"]),
        ("a.csv", "sep=;\nid;prompt\n1;a, b\n", ["a, b"]),
        ("a.csv", "id,prompt\n1,a\nid,prompt\n2,b\n", ["a", "b"]),
        ("a.csv", "Question\n\nid;question;answer\n1;Hello;Hi\n2;Bye;Ciao\n", ["Hello", "Bye"]),
        ("a.csv", "Input,,Expected\nid,prompt,answer\n1,Hello,Hi\n", ["Hello"]),
        ("a.csv", ",prompt,kind\n0,Hello,question\n1,Bye,text\n", ["Hello", "Bye"]),
        ("a.csv", 'id;prompt\n1;"Read:\nid,text,answer\n1,a,b"', ["Read:\nid,text,answer\n1,a,b"]),
        ("a.csv", 'prompt,"answer\n(gold)"\nHello,Hi\n', ["Hello"]),
        ("a.csv", 'prompt,"answer, gold"\n    return x,Hi\n', ["    return x"]),
        ("a.csv", "prompt, answer\n    return x, Hi\n", ["    return x"]),
        ("a.csv", "prompt\nHallo, wie geht es?\nDear Sir,\n", ["Hallo, wie geht es?", "Dear Sir,"]),
        (
            "a.csv",
            "prompt\nName the input, output, text\nHi\n",
            ["Name the input, output, text", "Hi"],
        ),
        ("a.tsv", 'id\tprompt\n1\t"def f():\n\treturn 1"\n', ["def f():\n\treturn 1"]),
        ("a.tsv", 'prompt\na, "b"\n', ['a, "b"']),
        ("a.txt", "\ufeffdef f():\r\n\r\n    pass\r\n", ["def f():\n\n    pass\n"]),
        ("a.jsonl", '{"prompt": 2.50}', ["2.50"]),
    ],
)
def test_text_stays_text(dataset, name, content, expected):
    assert list_texts(sample_dataset(dataset(name, content))) == expected


def test_a_prompt_per_line(dataset):
    assert list_texts(sample_dataset(dataset("a.txt", "a \r\n\n007", per_line=True))) == [
        "a",
        "007",
    ]
    assert list_texts(sample_dataset(dataset("a.py", "a\nb", per_line=False))) == ["a\nb"]
    with pytest.raises(UserError, match="per_line: true"):
        check_dataset(dataset("a.txt", "a\nb\nc", sample=2))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": \n', "line 3: not valid JSON"),
        ("a.jsonl", "", "no records"),
        ("a.json", '[{"prompt": "a"},]', "trailing commas"),
        ("a.json", '[{"prompt": "a"}', "cut short"),
        ("a.json", '[{"prompt": "a"},\n{prompt: 1}]', "line 2: not valid JSON"),
        ("a.jsonl", '["a", "b"]\n["c", "d"]', "several lists"),
        ("a.csv", "prompt\nПривет, как дела?".encode("cp1251"), "Save it as UTF-8"),  # noqa: RUF001
        ("a.csv", "prompt\n今天天气怎么样".encode("gbk"), "Save it as UTF-8"),
        ("a.csv", "Input,,Expected\nnr,prompt,gold\n1,Hello,Hi\n", "rows 1 and 2 could both"),
        ("a.csv", "Tickets\n\nnr;body\n1;a, b\n2;c\n", "`field:`; the columns are 'nr', 'body'"),
        ("a.csv", "Question\n\nid;body\n1;a\n", "the columns are 'id', 'body'"),
        (
            "a.tsv",
            'prompt\tanswer\n"Unclosed\tA\nsecond\tB\nHow long is 12"\tC\n',
            "line 2: a quote joins 3 lines",
        ),
        ("a.txt", "a".encode("utf-16-le"), "Save it as UTF-8"),
        ("a.csv", "id,prompt\n1,a\n2,b, c\n", "line 3: 3 cells under a header of 2"),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: unexpected end"),
        ("a.csv", "id,kind,body\n1,question,Why?\n2,text,So.\n", "field:.*'id', 'kind', 'body'"),
        ("a.csv", "prompt,Prompt\na,b\n", "two fields are named 'prompt'"),
        ("a.csv", "id,prompt\n1,\n", r"empty prompt \(1\)"),
        ("a.parquet", "prompt", "cannot be read as Parquet"),
        ("a.xlsx", "PK", "cannot be read as a workbook"),
        ("a.docx", "PK", "ends in one of"),
    ],
)
@pytest.mark.parametrize("read", [check_dataset, sample_dataset])
def test_bad_files_name_the_cause(dataset, read, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(dataset(name, content, sample=1))


def test_truncated_gzip(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(JSON_LINES.encode())[:-20])
    with pytest.raises(UserError, match="cannot be read"):
        sample_dataset(Dataset(path=tmp_path / "a.jsonl.gz"))


@pytest.mark.parametrize(
    ("name", "around"),
    [
        ("a.jsonl", '{"prompt": "a", "unused": "%s"}'),
        ("a.json", '[{"prompt": "a", "unused": "%s"}]'),
        ("a.csv", "prompt\n%s"),
        ("a.txt", "%s"),
    ],
)
def test_record_size_limit(dataset, name, around):
    with pytest.raises(UserError, match="limit of 4,000,000"):
        sample_dataset(dataset(name, around % ("x" * (MAX_RECORD_CHARS + 200_000))))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_memory_does_not_follow_file_size(dataset, name):
    line = json.dumps({"prompt": "x" * 4000})
    content = {
        "a.jsonl": "\n".join([line] * 4000),
        "a.json": '{"data": [' + ",".join([line] * 4000) + "]}",
        "a.csv": "prompt\n" + ("x" * 4000 + "\n") * 4000,
    }[name]
    large = dataset(name, content, sample=4)
    sample_dataset(Dataset(prompts=["a", "b"], sample=1))  # imports are not the file's cost
    tracemalloc.start()
    try:
        assert sample_dataset(large).total == 4000
        assert tracemalloc.get_traced_memory()[1] < len(content) / 4
    finally:
        tracemalloc.stop()


def test_parquet_tools_lose_the_keys_of_other_records(tmp_path):
    import pyarrow.parquet

    rows = [
        {"prompt": "a", "tools": [{"function": {"name": "f", "parameters": {key: 1}}}]}
        for key in "xy"
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    records = sample_dataset(Dataset(path=tmp_path / "a.parquet")).records
    assert [record.tools for record in records] == [row["tools"] for row in rows]


def test_parquet(tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert list_texts(sample_dataset(Dataset(path=tmp_path / "a.parquet"))) == AWKWARD


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    return library


def test_hub_directory_of_data_files(datasets, tmp_path):
    directory = tmp_path / "set"
    directory.mkdir()
    (directory / "train.csv").write_text("question,answer\n12,1\n")
    (directory / "test.csv").write_text("question,answer\nNA,1\n007,02\n")
    dataset = Dataset.model_validate({"hub": "set"}, context={"directory": tmp_path})
    sample = sample_dataset(dataset)
    assert (list_texts(sample), sample.field) == (["NA", "007"], "question (test split)")
    assert sample.records[1].reference == "02"
    assert list_input_files(dataset) == [directory]
    assert list_texts(sample_dataset(Dataset(hub=str(directory), split="train"))) == ["12"]
    with pytest.raises(UserError, match="Did you mean 'train'"):
        sample_dataset(Dataset(hub=str(directory), split="trian"))


def test_hub_directory_saved_to_disk(datasets, tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    assert list_texts(sample_dataset(Dataset(hub=str(tmp_path / "saved")))) == AWKWARD
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match="cannot be loaded"):
        sample_dataset(Dataset(hub=str(tmp_path / "empty")))


def test_hub_names_the_missing_extra(monkeypatch):
    monkeypatch.setattr(hub, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"\.\[datasets\]"):
        check_dataset(Dataset(hub="owner/name"))


@pytest.mark.parametrize(
    ("name", "total", "field", "references", "start"),
    [
        ("spider/dev.json", 381, "question", 381, "How many singers"),
        ("humaneval/HumanEval.jsonl.gz", 164, "prompt", 164, "from typing"),
        ("mt_bench/question.jsonl", 80, "turns", 38, "Compose an"),  # a 39th reference is blank
        ("sharegpt/dummy_conversation.json", 500, "conversations", 500, "Have a nice"),
        ("gsm8k/test.jsonl", 1319, "question", 1319, "Janet"),
        ("openai_chat/toy_chat_fine_tuning.jsonl", 4, "messages", 4, "I fell"),
        ("awesome_prompts/prompts.csv", 58, "prompt", 0, "I want you"),
        ("codegeex/test_prompt.txt", 1, "the whole file", 0, "code translation"),
        ("vllm/sonnet.txt", 1, "the whole file", 0, "FROM fairest"),
    ],
)
def test_public_files(shared_data, name, total, field, references, start):
    sample = sample_dataset(Dataset(path=shared_data / name))
    assert (sample.total, len(sample.records), sample.field) == (total, total, field)
    assert sum(record.reference is not None for record in sample.records) == references
    assert list_texts(sample)[0].startswith(start)
    assert sample.skipped == ({"no user turn": 1} if "openai" in name else {})
