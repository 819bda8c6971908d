"""Generated tokens decode to the text that a user of the model would get."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tiny_models
from gensweep.data.tokenizer import FILE, decode_tokens, save_tokenizer

PIECES = ["<unk>", "▁", "▁▁▁", "▁return", "▁x", ":", "▁,", "\n"]
DECODERS = {
    "metaspace": decoders.Metaspace(),
    "llama2": decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    ),
}


def create_sentencepiece_tokenizer(decoder, **settings):
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], 0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), DECODERS[decoder]
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def get_ids(*pieces):
    return [PIECES.index(piece) for piece in pieces]


def test_special_tokens_are_hidden_except_thinking_tags(tmp_path):
    tokenizer = tiny_models.build_tokenizer(chat=False)
    tokenizer.add_tokens(["<think>", "</think>", "[/THINK]", "<|im_end|>"], special_tokens=True)
    save_tokenizer(tokenizer, True, tmp_path)
    text = " naïve<think>\n  x</think>y[/THINK]"
    assert decode_tokens(tmp_path, tokenizer(f"{text}<|im_end|></s>")["input_ids"]) == text


@pytest.mark.parametrize("decoder", DECODERS)
def test_a_continuation_keeps_its_indentation(tmp_path, decoder):
    tokenizer = create_sentencepiece_tokenizer(decoder)
    prompt, output = get_ids("▁x", ":", "\n"), get_ids("▁▁▁", "▁return", "▁x")
    save_tokenizer(tokenizer, True, tmp_path)
    assert decode_tokens(tmp_path, output) == "    return x"
    assert tokenizer.decode(prompt + output) == tokenizer.decode(prompt) + "    return x"


@pytest.mark.parametrize(("clean_up", "expected"), [(False, "x , x"), (True, "x, x")])
def test_a_decoders_output_is_a_text_of_its_own(tmp_path, clean_up, expected):
    tokenizer = create_sentencepiece_tokenizer("metaspace", clean_up_tokenization_spaces=clean_up)
    save_tokenizer(tokenizer, False, tmp_path)
    output = get_ids("▁x", "▁,", "▁x")
    assert decode_tokens(tmp_path, output) == tokenizer.decode(output) == expected


def test_the_saved_tokenizer_neither_truncates_nor_pads(tmp_path):
    tokenizer = tiny_models.build_tokenizer(chat=False)
    expected = tokenizer("a longer text than two tokens")["input_ids"]
    tokenizer.backend_tokenizer.enable_truncation(2)
    tokenizer.backend_tokenizer.enable_padding(length=64)
    save_tokenizer(tokenizer, True, tmp_path)
    saved = Tokenizer.from_file(str(tmp_path / FILE))
    assert saved.encode("a longer text than two tokens").ids == expected


def test_byt5s_bytes_are_decoded_as_utf8(tmp_path):
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer()
    save_tokenizer(tokenizer, False, tmp_path)
    assert decode_tokens(tmp_path, tokenizer("naïve 日本\n")["input_ids"]) == "naïve 日本\n"
