# How fast would a model of CodeGeeX-13B's shape be on this GPU? Random weights answer that with no
# download. They say nothing of quality, so none is scored.
# The weights alone are 25 GB at fp16. This file has not run on a real GPU.
#
#     gensweep run examples/code_generation_13b.yaml

models:
  shape_13b:
    source: gpt_shape  # a directory with only a config.json; a Hub id works too
    weights: random
    overrides: {n_layer: 39, n_embd: 5120, n_head: 40, vocab_size: 52224, n_positions: 2048}

variants:  # the first is the baseline
  half: {engine: torch, precision: fp16, device: cuda}
  graphs:  # docs/gpu.md
    engine: torch
    precision: [fp16, fp8, int4]  # fp8 needs compute capability 8.9; before that, use int8
    device: cuda
    compile: true
    options: {decode: static}

workloads:
  # Exact lengths, since a random model ends its output by chance. Read `peak_vram_mb` too.
  grid: {prompt_tokens: 128, new_tokens: 128, batch_size: [1, 4]}

confirm: false  # each of its five rounds would load the weights again
