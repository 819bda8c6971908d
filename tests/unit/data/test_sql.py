import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy
import psutil
import pytest

from gensweep.config.dataset import Dataset
from gensweep.core.errors import UserError
from gensweep.data.metrics import sql
from gensweep.data.metrics.sql_process import open_read_only
from gensweep.data.metrics.task import compute_task_scores
from gensweep.data.record import Record
from gensweep.data.sampling import check_dataset, list_input_files, sample_dataset
from locations import ROOT

SPIDER = ROOT / "examples" / "spider_sample"
LIBRARY = SPIDER / "database" / "library" / "library.sqlite"
FRENCH = "SELECT name FROM author WHERE country = 'France'"


@pytest.fixture(scope="module")
def runner():
    with closing(sql.QueryRunner()) as runner:
        yield runner


@pytest.mark.parametrize(
    ("reference", "output", "expected"),
    [
        (FRENCH, "select name from author where author_id in (2, 4) order by name desc", 1),
        (FRENCH, "SELECT name FROM author", 0),
        (FRENCH, f"{FRENCH} UNION ALL {FRENCH}", 0),
        (FRENCH, f"Here it is:\n```sql\n{FRENCH};\n```\nIt's simple.", 1),
        (FRENCH, f"```\n{FRENCH}", 1),
        (FRENCH, f"{FRENCH}\n```\nDone.", 1),
        (FRENCH, f" {FRENCH}\n\nNext question", 1),
        (FRENCH, f"{FRENCH} AND name != ';'; That's all.", 1),
        (FRENCH, "I cannot say.", 0),
        (FRENCH, "SELECT '\0'", 0),
        (f"{FRENCH} ORDER BY name", f"{FRENCH} ORDER BY birth_year DESC", 1),
        (f"{FRENCH} order\nby name", f"{FRENCH} ORDER BY name DESC", 0),
        (f"SELECT * FROM ({FRENCH} ORDER BY name)", f"{FRENCH} ORDER BY name DESC", 1),
        (f"{FRENCH} AND name != 'order by'", f"{FRENCH} ORDER BY name DESC", 1),
        ("SELECT 0.3, 2", "SELECT 0.1 + 0.2, 2.0", 1),
        ("SELECT 0.3", "SELECT 0.3001", 0),
        ("SELECT 1 WHERE 0", "", 0),
        ("SELECT 1 WHERE 0", "-- nothing", 0),
        ("SELECT missing FROM author", FRENCH, None),
    ],
)
def test_sql_execution(runner, reference, output, expected):
    assert sql.score_execution(runner, str(LIBRARY), reference, output) == expected


COUNTING = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n{}) "


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM book RETURNING title",
        "DROP TABLE loan",
        "CREATE TEMP TABLE t (a)",
        "ATTACH '{directory}/other.db' AS other",
        "VACUUM INTO '{directory}/copy.db'",
        "PRAGMA table_info(book)",
        "SELECT zeroblob(2000000)",
        "SELECT " + ", ".join(["1"] * 201),
        COUNTING.format(" LIMIT 100001") + "SELECT i FROM n",
        COUNTING.format(" LIMIT 100") + "SELECT zeroblob(900000) FROM n",
    ],
    ids=lambda statement: statement[-24:],
)
def test_only_bounded_reads_run(runner, tmp_path, statement):
    copy = Path(shutil.copy(LIBRARY, tmp_path))
    assert runner.run_query(str(copy), statement.format(directory=tmp_path)) is None
    assert list(tmp_path.iterdir()) == [copy]
    assert copy.read_bytes() == LIBRARY.read_bytes()


@pytest.mark.parametrize(
    "statement",
    [
        COUNTING.format("") + "SELECT count(*) FROM n",
        "SELECT printf('%.*c',900000,'a') LIKE '%'||printf('%.*c',40000,'a')||'b'",
    ],
    ids=["recursion", "one-function-call"],
)
def test_an_endless_query_is_stopped(runner, monkeypatch, statement):
    with monkeypatch.context() as patch:
        patch.setattr(sql, "MAX_QUERY_SECONDS", 0.05)
        assert runner.run_query(str(LIBRARY), statement) is None
    assert runner.run_query(str(LIBRARY), "SELECT 9") == [(9,)]


def test_a_large_sort_writes_nothing_to_disk(runner):
    assert runner.run_query(str(LIBRARY), "SELECT 1") == [(1,)]
    process = psutil.Process(runner._process.pid)
    written_before = process.io_counters().write_chars
    sort = "SELECT length(b) FROM (SELECT zeroblob(900000) || i b FROM n ORDER BY -i)"
    assert len(runner.run_query(str(LIBRARY), COUNTING.format(" LIMIT 30") + sort)) == 30
    assert process.io_counters().write_chars - written_before < 10_000


def test_a_database_in_wal_mode(runner, tmp_path):
    path = tmp_path / "a.sqlite"
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.executescript(
            "PRAGMA journal_mode = WAL; CREATE TABLE t (a); INSERT INTO t VALUES (1)"
        )
        assert runner.run_query(str(path), "SELECT a FROM t") == [(1,)]  # still in the -wal file
    assert runner.run_query(str(path), "SELECT a FROM t") == [(1,)]
    assert list(tmp_path.iterdir()) == [path]


def test_sql_after_a_thinking_block():
    record, broken = (Record(0, [], query, str(LIBRARY)) for query in (FRENCH, "SELECT missing"))
    pairs = [
        (record, f"<think>```sql\nSELECT 1\n```</think>\n{FRENCH}"),
        (record, f"<think>```sql\n{FRENCH}\n```"),
        (broken, "<think>"),
    ]
    assert compute_task_scores("sql_execution", pairs) == [1, 0, None]


@pytest.mark.parametrize("name", ["library", "ferries"])
def test_shipped_database_matches_its_script(name):
    path = SPIDER / "database" / name / f"{name}.sqlite"
    with closing(sqlite3.connect(":memory:")) as built, closing(open_read_only(path)) as kept:
        built.executescript(path.with_suffix(".sql").read_text())
        assert list(kept.iterdump()) == list(built.iterdump())


def test_shipped_references_run_and_differ(runner):
    dataset = Dataset(path=SPIDER / "dev.json", schemas=SPIDER / "database", metric="sql_execution")
    records = sample_dataset(dataset).records
    assert all(runner.run_query(record.database, record.reference) for record in records)
    assert compute_task_scores("sql_execution", [(r, r.reference) for r in records]) == [1] * 16
    others = [(r, records[index - 1].reference) for index, r in enumerate(records)]
    assert compute_task_scores("sql_execution", others) == [0] * 16
    names = [path.name for path in list_input_files(dataset)]
    assert names == ["dev.json", "ferries.sqlite", "library.sqlite"]


def test_every_source_of_schemas_gives_the_same_prompts(tmp_path):
    for path in SPIDER.glob("database/*/*.sqlite"):
        shutil.copy(path, tmp_path)
    from_json, nested, flat = (
        sample_dataset(Dataset(path=SPIDER / "dev.json", schemas=schemas))
        for schemas in (SPIDER / "tables.json", SPIDER / "database", tmp_path)
    )
    assert from_json == nested == flat
    record = flat.records[0]
    assert record.shorten.splitlines() == [
        "author(author_id, name, country, birth_year)",
        "book(book_id, title, author_id, year, pages)",
        "loan(loan_id, book_id, branch, days)",
        "book.author_id = author.author_id",
        "loan.book_id = book.book_id",
    ]
    assert "How many books are there?" in record.messages[0]["content"].split(record.shorten)[1]


def test_schema_in_a_template():
    keys = {"path": SPIDER / "dev.json", "schemas": SPIDER / "tables.json"}
    record = sample_dataset(Dataset(template="{question} | {db_id} | {schema}", **keys)).records[0]
    assert (
        record.messages[0]["content"] == f"How many books are there? | library | {record.shorten}"
    )
    with pytest.raises(UserError, match=r"has no \{schema\}"):
        check_dataset(Dataset(template="{question}", **keys))


@pytest.mark.parametrize("schemas", ["tables.json", "database"])
def test_unknown_database(tmp_path, schemas):
    (tmp_path / "a.csv").write_text("db_id,question\nlibrary,a\nlibary,b\n")
    with pytest.raises(UserError, match=r"record 2.*no database 'libary'. Did you mean 'library'"):
        sample_dataset(Dataset(path=tmp_path / "a.csv", schemas=SPIDER / schemas))


def test_damaged_schemas(tmp_path):
    (tmp_path / "library.sqlite").write_text("not a database")
    with pytest.raises(UserError, match="cannot be read as an SQLite database"):
        check_dataset(Dataset(path=SPIDER / "dev.json", schemas=tmp_path))
    with pytest.raises(UserError, match="not in the format of Spider's"):
        check_dataset(Dataset(path=SPIDER / "dev.json", schemas=SPIDER / "dev.json"))


def test_spider_at_full_size(shared_data):
    dev, tables = shared_data / "spider" / "dev.json", shared_data / "spider" / "tables.json"
    sample = sample_dataset(Dataset(path=dev, schemas=tables, sample=128, seed=42))
    rows = json.loads(dev.read_text())
    picked = numpy.random.default_rng(42).choice(len(rows), size=128, replace=False)
    for record, index in zip(sample.records, picked, strict=True):
        assert record.reference == rows[index]["query"]
        assert rows[index]["question"] in record.messages[0]["content"].split(record.shorten)[1]
