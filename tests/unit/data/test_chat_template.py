"""Records reach the chat template whole, and the template is applied once."""

import pytest

import tiny_models
from gensweep.core.errors import UserError
from gensweep.data.chat_template import ChatTemplate
from gensweep.data.encoding import Encoder
from gensweep.data.record import Record

CHATML = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
)
INSTRUCT = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
TEMPLATES = {
    "plain_text": (tiny_models.CHAT_TEMPLATE, "<s>"),
    "instruct": (INSTRUCT, "<s>"),
    "chatml": (CHATML, "<s>"),
    "bos_then_chatml": ("{{ bos_token }}" + CHATML, "<s>"),
    "bos_opens_each_turn": (CHATML, "<|im_start|>"),
    "no_bos": (CHATML, None),
}
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "When is high tide?"}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "get_tide"}}]}
TOOLS = [{"type": "function", "function": {"name": "get_tide"}}]


def create_encoder(template=CHATML, bos="<s>", max_tokens=None, **variables):
    tokenizer = tiny_models.build_tokenizer(chat=False)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template, tokenizer.bos_token = template, bos
    return Encoder(tokenizer, ChatTemplate(tokenizer, variables), max_tokens)


def create_record(text):
    return Record(0, [{"role": "user", "content": text}])


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("messages", [[QUESTION], [SYSTEM, QUESTION]], ids=["user", "system"])
def test_a_logged_prompt_is_not_templated_again(name, messages):
    encoder = create_encoder(*TEMPLATES[name])
    expected = encoder.encode_record(Record(0, messages))
    for logged in (expected.text, expected.text.removeprefix("<s>")):
        prompt = encoder.encode_record(create_record(logged))
        assert (prompt.tokens, prompt.text, prompt.messages) == (
            expected.tokens,
            expected.text,
            None,
        )


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_prompt_that_only_mentions_the_template_is_templated(name):
    encoder = create_encoder(*TEMPLATES[name])
    for text in ("What is <|im_start|>?", "Explain [INST] and [/INST]", "Write as my assistant:"):
        record = create_record(text)
        assert encoder.encode_record(record).messages == record.messages


def test_a_system_message_cannot_be_added_to_a_logged_prompt():
    logged = create_record("<|im_start|>user\nHi<|im_end|>\n").messages
    with pytest.raises(UserError, match="record 1 already holds the model's chat template"):
        create_encoder().encode_record(Record(0, [SYSTEM, *logged]))


def test_the_date_is_fixed():
    encoder = create_encoder(
        "  {% if strftime_now is defined %}{% set day = strftime_now('%d %b %Y') %}{% endif %}"
        "{{ day + ': ' + messages[0].content }}"
    )
    assert encoder.encode_record(create_record("Hi")).text == "26 Jul 2024: Hi"


def test_variables_reach_the_template_and_an_unused_one_is_refused():
    encoder = create_encoder(enable_thinking=False)
    encoder.template.check_variables()
    assert encoder.encode_record(create_record("Hi")).text.endswith("<think></think>")
    with pytest.raises(UserError, match=r"kwargs\.enable_think: .* mean 'enable_thinking'"):
        create_encoder(enable_think=False).template.check_variables()


def test_tools_calls_and_results_give_transformers_tokens():
    encoder, messages = create_encoder(), [QUESTION, CALL, {"role": "tool", "content": "noon"}]
    prompt = encoder.encode_record(Record(0, messages, tools=TOOLS))
    assert prompt.tokens == encoder.tokenizer.apply_chat_template(messages, TOOLS)["input_ids"]
    assert prompt.text.count("get_tide") == 2
    assert (prompt.messages, prompt.tools) == (messages, TOOLS)


def test_truncation_shortens_tool_results_and_keeps_their_question_and_call():
    results = [{"role": "tool", "content": f"{name} " * 500} for name in ("low", "high")]
    earlier = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    encoder = create_encoder(max_tokens=300)
    prompt = encoder.encode_record(
        Record(0, [SYSTEM, *earlier, QUESTION, CALL, *results], tools=TOOLS)
    )
    assert prompt.truncated and 290 <= len(prompt.tokens) <= 300
    assert prompt.messages[:3] == [SYSTEM, QUESTION, CALL] and len(prompt.messages) == 5
    assert prompt.text == encoder.template.render(prompt.messages, prompt.tools)


@pytest.mark.parametrize("body", ["raise_exception('no system role')", "'a' + 1"])
def test_a_template_error_names_the_record(body):
    with pytest.raises(UserError, match="chat template refuses record 1"):
        create_encoder("{{ " + body + " }}").encode_record(create_record("Hi"))
