# What each engine must do. The conformance suite asserts it, and docs/engines.md shows it.

# `refuses` lists each feature, or combination of features, that makes a cell `unsupported`.
engines:
  ctranslate2:
    cpu_precisions: [fp32, int8]
    snippets: [llama, t5]
    refuses:
      [[repetition_penalty], [session], [assisted], [compile], [beams, force_length], [beams, sampling]]
  llamacpp:
    cpu_precisions: [fp32, bf16, fp16, f16, int8, q8_0, int4, q4_0, q4_k_m, q5_k_m, q6_k]
    snippets: [llama]
    refuses: [[beams], [assisted], [compile], [encoder_decoder, batch]]
  onnxruntime:
    cpu_precisions: [fp32, int8, int4, tuned]
    snippets: [llama]
    refuses: [[beams], [encoder_decoder], [assisted], [compile], [batch, repetition_penalty]]
  openvino:
    cpu_precisions: [fp32, int8, int4]
    snippets: [llama]
    refuses:
      - [encoder_decoder]
      - [assisted]
      - [compile]
      - [beams, force_length]
      - [beams, sampling]
      - [beams, repetition_penalty]
      - [logprobs, force_length]
  torch:
    cpu_precisions: [fp32, bf16, fp16, int8_dynamic, int8_decoder_dynamic, int8]
    snippets: [llama, t5]
    refuses: []
  plugin:  # examples/my_engine.py
    cpu_precisions: [fp32, bf16, fp16]
    snippets: []
    refuses:
      - [beams]
      - [sampling]
      - [repetition_penalty]
      - [encoder_decoder]
      - [logits]
      - [logprobs]
      - [session]
      - [assisted]
      - [compile]

# `config` overrides tests/support/tiny_models.py. An engine gives transformers' logits and tokens,
# unless it is `unsupported` for the model, or `limited` to sequences within the config's threshold.
architectures:
  Llama 3:
    config:
      model_type: llama
      rope_parameters:
        rope_type: llama3
        rope_theta: 500000.0
        factor: 4.0
        low_freq_factor: 1.0
        high_freq_factor: 4.0
        original_max_position_embeddings: 128
  Qwen2:
    config: {model_type: qwen2, tie_word_embeddings: true}
  Qwen3:
    config: {model_type: qwen3, head_dim: 64}
  Qwen3 with YaRN:
    config:
      model_type: qwen3
      head_dim: 64
      rope_parameters:
        {rope_type: yarn, rope_theta: 1000000.0, factor: 4.0, original_max_position_embeddings: 128}
  Qwen3-MoE:
    config: {model_type: qwen3_moe}
    unsupported: [onnxruntime]
  Gemma 2:
    config: {model_type: gemma2, sliding_window: 32}
  Gemma 3:
    config: {model_type: gemma3_text, sliding_window: 32}
  Mistral with a sliding window:
    config: {model_type: mistral, sliding_window: 32}
    limited: [llamacpp]
  Phi-3 with a sliding window:
    config: {model_type: phi3, sliding_window: 32, original_max_position_embeddings: 512}
    limited: [llamacpp]
  Phi-3 with LongRoPE:
    config:
      model_type: phi3
      rope_scaling:
        type: longrope
        short_factor: [1, 1, 1, 1, 1.1, 1.1, 1.1, 1.1, 1.2, 1.2, 1.2, 1.2, 1.5, 1.5, 1.5, 1.5]
        long_factor: [1, 1, 1, 1, 1.5, 1.5, 1.5, 1.5, 2, 2, 2, 2, 4, 4, 4, 4]
    limited: [ctranslate2, llamacpp, openvino]
    unbatched: [onnxruntime]
  SmolLM3:
    config: {model_type: smollm3}
    unsupported: [ctranslate2]
  GPT-2:
    config: {model_type: gpt2}
    unsupported: [onnxruntime]
  StarCoder2 with a sliding window:
    config: {model_type: starcoder2, sliding_window: 32}
    limited: [llamacpp]
    unsupported: [ctranslate2, onnxruntime]
  T5 1.1 and Flan-T5:
    config: {model_type: t5, feed_forward_proj: gated-gelu, tie_word_embeddings: false}
    unsupported: [onnxruntime, openvino]
  T5 and CodeT5:
    config: {model_type: t5}
    unsupported: [onnxruntime, openvino]
  M2M100 and NLLB:
    config: {model_type: m2m_100, forced_bos_id: 77}
    unsupported: [llamacpp, onnxruntime, openvino]
