"""A shipped directory encodes a dataset's own rows as the sweep did."""

import json
from types import SimpleNamespace

import pytest

from gensweep.config.dataset import Dataset
from gensweep.core.errors import UserError
from gensweep.data.sampling import sample_dataset
from gensweep.ship.settings_builder import build_prompt_settings
from gensweep.ship.standalone.prompts import PromptEncoder
from gensweep.specs.inputs import PromptSet
from server_fixtures import MODEL
from tiny_models import build_tokenizer

SCHEMAS = [
    {
        "db_id": "shop",
        "table_names_original": [f"table_{index}" for index in range(30)],
        "column_names_original": [[index, "price"] for index in range(30)],
    }
]
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def tokenizer_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tokenizer")
    build_tokenizer(chat=True).save_pretrained(directory)
    return directory


def create_encoder(tmp_path, tokenizer_directory, rows, **keys):
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    dataset = Dataset(path=tmp_path / "rows.json", **keys)
    records = sample_dataset(dataset).records
    prompt_set = PromptSet(tmp_path, None, max_input_tokens=120)
    cell = SimpleNamespace(dataset=dataset.model_dump(), records=records, prompt_set=prompt_set)
    return PromptEncoder(build_prompt_settings(cell), tokenizer_directory, MODEL), records


@pytest.mark.parametrize(
    ("rows", "keys", "prompt"),
    [
        ([{"Ticket": "late"}], {"field": "Ticket", "system": "Sort it."}, "late"),
        ([{"Ticket": "late"}], {"field": "Ticket"}, {"Ticket": "late"}),
        ([{"instruction": "Add.", "input": "1 2"}], {}, {"instruction": "Add.", "input": "1 2"}),
        ([{"a": "x", "b": {"c": 2}}], {"template": "{a} {{{b.c}}}"}, {"a": "x", "b": {"c": 2}}),
        ([{"messages": [SYSTEM, {"role": "user", "content": t}]} for t in "ab"], {}, "a"),
        ([{"prompt": "long text " * 99}], {}, "long text " * 99),
    ],
)
def test_a_prompt_gets_the_ids_of_its_record(tmp_path, tokenizer_directory, rows, keys, prompt):
    encoder, records = create_encoder(tmp_path, tokenizer_directory, rows, **keys)
    assert encoder.encode_prompt(0, prompt) == encoder.encoder.encode_record(records[0])


def test_half_of_a_surrogate_pair_is_named(tmp_path, tokenizer_directory):
    encoder, _ = create_encoder(tmp_path, tokenizer_directory, [{"prompt": "a"}])
    with pytest.raises(UserError, match="prompt 1 has half of a surrogate pair"):
        encoder.encode_prompt(0, "\ud83d x")


def test_a_schema_is_a_field_and_is_what_truncation_shortens(tmp_path, tokenizer_directory):
    (tmp_path / "tables.json").write_text(json.dumps(SCHEMAS))
    rows = [{"question": "How many?", "db_id": "shop", "system": "Be brief.", "context": "2027"}]
    encoder, [record] = create_encoder(
        tmp_path, tokenizer_directory, rows, schemas=tmp_path / "tables.json"
    )
    prompt = encoder.encode_prompt(0, rows[0] | {"schema": record.shorten})
    assert prompt.truncated
    assert prompt == encoder.encoder.encode_record(record)
    with pytest.raises(UserError, match="has the fields schema, question"):
        encoder.encode_prompt(0, "How many?")


def test_system_messages_that_differ_are_not_shipped(tmp_path, tokenizer_directory):
    rows = [{"prompt": "a", "system": name} for name in ("Alice's", "Bob's")]
    encoder, _ = create_encoder(tmp_path, tokenizer_directory, rows)
    assert "Alice" not in repr(encoder.settings)
