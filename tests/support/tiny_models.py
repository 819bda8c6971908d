"""Tiny random-weight models of real architectures, with a tokenizer trained on the spot."""

from pydoc_data.topics import topics

VOCABULARY = 512
PAD, BOS, EOS = 0, 1, 2
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
DECODER = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
GEMMA = {**DECODER, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 128}
GPT = {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 256}
SHAPES = {
    "llama": DECODER,
    "qwen2": DECODER,
    "qwen3": DECODER,
    "qwen3_moe": {
        **DECODER,
        "head_dim": 32,
        "moe_intermediate_size": 64,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
    },
    "mistral": DECODER,
    "phi3": {**DECODER, "intermediate_size": 192, "original_max_position_embeddings": 256},
    "smollm3": {**DECODER, "num_hidden_layers": 4},  # every fourth layer has no RoPE
    "starcoder2": DECODER,
    "gemma3_text": {**GEMMA, "num_hidden_layers": 6},  # every sixth layer has no window
    "gemma2": GEMMA,
    "gpt2": GPT,
    "gpt_bigcode": GPT,
    "t5": {  # CodeT5's architecture
        "d_model": 128,
        "d_ff": 256,
        "d_kv": 32,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": PAD,
    },
    "m2m_100": {  # NLLB's architecture
        "d_model": 128,
        "init_std": 0.15,
        "scale_embedding": False,
        "max_position_embeddings": 256,
        "decoder_start_token_id": EOS,
        "pad_token_id": 1,  # its positions start after this id
        **dict.fromkeys(["encoder_layers", "decoder_layers"], 2),
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
        **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 256),
    },
}


def build_tokenizer(chat):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([topics["execmodel"]], trainer)
    bpe.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE if chat else None,
    )


def _rescale_t5_weights(model):
    """As initialized, T5 attends evenly and its tied embedding repeats the start token for ever."""
    for name, weight in model.named_parameters():
        if name.endswith(".q.weight"):
            weight.data *= 2
        elif name.endswith("relative_attention_bias.weight"):
            weight.data *= 8
    model.decoder.final_layer_norm.weight.data.normal_(0, 1.7)


def build_model(directory, model_type="llama", seed=0, forced_bos_id=None, **overrides):
    """Save a model whose outputs depend on the whole prompt, with top tokens well apart."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    settings = {"vocab_size": VOCABULARY, "initializer_range": 0.15, **SHAPES[model_type]}
    ids = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    config = AutoConfig.for_model(model_type, **{**ids, **settings, **overrides})
    torch.manual_seed(seed)
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model = kind.from_config(config)
    if model_type == "t5":
        _rescale_t5_weights(model)
    model.generation_config.forced_bos_token_id = forced_bos_id
    model.save_pretrained(directory)
    build_tokenizer(chat=not config.is_encoder_decoder).save_pretrained(directory)
    return directory
