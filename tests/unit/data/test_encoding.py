"""Records and running text become the token ids that a user would expect."""

import random
from itertools import combinations

import pytest

import tiny_models
from gensweep.core.errors import UserError
from gensweep.core.passages import iterate_passages
from gensweep.data.chat_template import ChatTemplate
from gensweep.data.encoding import Encoder, make_grid_prompts
from gensweep.data.record import Record, Sample
from gensweep.stages.encode_prompts import encode_quality_prompts
from tiny_models import BOS, EOS

QUESTION = "\n\nWhich code block is executed first?"
SCHEMA = "\n".join(f"table{n}(id, name, value)" for n in range(30))


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_models.build_tokenizer(chat=True)


def create_encoder(tokenizer, chat, max_tokens):
    return Encoder(tokenizer, ChatTemplate(tokenizer) if chat else None, max_tokens)


def record(*contents, system=None, **fields):
    roles = ["user", "assistant"] * len(contents)
    turns = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]
    return Record(6, [{"role": "system", "content": system}] * bool(system) + turns, **fields)


@pytest.mark.parametrize(("chat", "text"), [(True, "<s>user: Hi\nassistant:"), (False, "Hi")])
def test_one_bos_with_the_template_and_without(tokenizer, chat, text):
    prompt = create_encoder(tokenizer, chat, None).encode_record(record("Hi"))
    assert (prompt.text, prompt.record, prompt.truncated) == (text, 6, False)
    assert (prompt.tokens[0], prompt.tokens.count(BOS)) == (BOS, 1)
    assert tokenizer.decode(prompt.tokens[1:]) == text.removeprefix("<s>")


def test_a_conversation_keeps_its_roles_without_a_template(tokenizer):
    prompt = create_encoder(tokenizer, False, None).encode_record(record("a", "b", "c"))
    assert prompt.text == "user: a\nassistant: b\nuser: c\nassistant:"


def test_a_prompt_at_the_limit_is_untouched(tokenizer):
    whole = create_encoder(tokenizer, False, None).encode_record(record(SCHEMA))
    assert (
        create_encoder(tokenizer, False, len(whole.tokens)).encode_record(record(SCHEMA)) == whole
    )
    assert (
        create_encoder(tokenizer, False, len(whole.tokens) - 1)
        .encode_record(record(SCHEMA))
        .truncated
    )


@pytest.mark.parametrize("chat", [False, True])
def test_truncation_takes_the_schemas_end_and_never_the_question(tokenizer, chat):
    for limit in random.Random(0).sample(range(50, 300), 25):
        asked = record(f"Tables:\n{SCHEMA}{QUESTION}", shorten=SCHEMA)
        prompt = create_encoder(tokenizer, chat, limit).encode_record(asked)
        assert prompt.truncated
        assert limit - 3 <= len(prompt.tokens) <= limit
        kept, question, _ = prompt.text.partition("Tables:\n")[2].partition(QUESTION)
        assert question == QUESTION
        assert SCHEMA.startswith(kept)


def test_a_question_that_cannot_fit_is_an_error(tokenizer):
    with pytest.raises(UserError, match=r"record 7 does not fit in max_input_tokens \(5\)"):
        create_encoder(tokenizer, False, 5).encode_record(record(SCHEMA + QUESTION, shorten=SCHEMA))


def test_without_a_schema_both_ends_and_the_template_stay(tokenizer):
    prompt = create_encoder(tokenizer, True, 100).encode_record(
        record(f"Read this. {SCHEMA}{QUESTION}")
    )
    assert len(prompt.tokens) <= 100
    assert prompt.text.startswith("<s>user: Read this.")
    assert prompt.text.endswith(f"{QUESTION}\nassistant:")


def test_the_oldest_exchange_goes_first_and_the_system_turn_stays(tokenizer):
    prompt = create_encoder(tokenizer, True, 60).encode_record(
        record(SCHEMA, "b", "c", "d", "e", system="s")
    )
    assert prompt.text == "<s>system: s\nuser: c\nassistant: d\nuser: e\nassistant:"
    assert prompt.truncated


@pytest.mark.parametrize("length", [1, 2, 3, 64, 2048, 20_000])
def test_grid_prompts_have_the_exact_length(tokenizer, length):
    prompts = make_grid_prompts(tokenizer, iterate_passages(), length, 3)
    assert [len(prompt.tokens) for prompt in prompts] == [length] * 3
    assert [prompt.tokens.count(BOS) for prompt in prompts] == [length > 1] * 3


def test_grid_rows_share_no_prefix_worth_caching(tokenizer):
    prompts = make_grid_prompts(tokenizer, iterate_passages(), 64, 64)
    for first, second in combinations(prompts, 2):
        assert first.tokens[:8] != second.tokens[:8]


def test_a_grid_keeps_the_end_token_that_an_encoder_expects():
    from tokenizers.processors import TemplateProcessing

    tokenizer = tiny_models.build_tokenizer(chat=False)
    ending = TemplateProcessing("$A </s>", special_tokens=[("</s>", EOS)])
    tokenizer.backend_tokenizer.post_processor = ending
    (prompt,) = make_grid_prompts(tokenizer, iterate_passages(), 16, 1)
    assert (len(prompt.tokens), prompt.tokens.index(EOS)) == (16, 15)


def test_too_little_text_is_an_error_and_is_never_repeated(tokenizer):
    with pytest.raises(UserError, match="prompt_tokens: 64 needs more text"):
        make_grid_prompts(tokenizer, ["A short text."], 64, 1)


def test_quality_starts_all_over_a_sorted_file_and_ends_with_built_in_prompts(tokenizer):
    records = [Record(n, [{"role": "user", "content": f"Topic {n // 10}"}]) for n in range(80)]
    prompts = encode_quality_prompts(
        create_encoder(tokenizer, True, None), Sample(records, [], 80, "prompt")
    )
    assert len({prompt.record // 10 for prompt in prompts[:8]}) > 3
    assert sorted(prompt.record for prompt in prompts[:80]) == list(range(80))
    assert prompts[80].record < 0


def test_a_long_conversation_is_shortened_with_few_encodings(tokenizer, monkeypatch):
    rendered_turns = []
    render = ChatTemplate.render

    def count_turns(self, messages, tools=None):
        rendered_turns.append(len(messages))
        return render(self, messages, tools)

    monkeypatch.setattr(ChatTemplate, "render", count_turns)
    conversation = record(*(f"Turn {index}" for index in range(401)))
    prompt = create_encoder(tokenizer, True, 200).encode_record(conversation)
    assert sum(rendered_turns) < 3 * 401
    kept_count = len(prompt.messages)
    assert prompt.messages == conversation.messages[-kept_count:]
    longer = tokenizer.apply_chat_template(
        conversation.messages[-kept_count - 2 :], add_generation_prompt=True
    )
    assert len(prompt.tokens) <= 200 < len(longer["input_ids"])


@pytest.mark.parametrize("chat", [False, True])
def test_a_prompt_that_starts_with_bos_gets_no_second_one(tokenizer, chat):
    encoder = create_encoder(tokenizer, chat, None)
    assert (
        encoder.encode_record(record("<s>Hi")).tokens == encoder.encode_record(record("Hi")).tokens
    )


def test_tools_and_calls_are_part_of_a_transcript_without_a_template(tokenizer):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    messages = [{"role": "user", "content": "a"}, call, {"role": "tool", "content": "b"}]
    prompt = create_encoder(tokenizer, False, None).encode_record(
        Record(0, messages, tools=[{"name": "f"}])
    )
    assert prompt.text == (
        'tools: [{"name": "f"}]\nuser: a\nassistant: [{"name": "f"}]\ntool: b\nassistant:'
    )
    assert (prompt.messages, prompt.tools) == (None, None)
