# Prompt length × new tokens, with and without a small draft model. Greedy, at exact lengths.
# Read `tokens_per_s`, `speedup` and `acceptance_rate`.
#
#     gensweep run examples/length_grid.yaml

models:
  target: HuggingFaceTB/SmolLM2-360M-Instruct  # at full size: google/gemma-2-9b

variants:  # the first is the baseline
  # Gemma 2 caps its attention logits only with `options: {attention: eager}`.
  plain: {engine: torch, precision: fp32}
  drafted:  # gensweep's loop; the draft runs at int4 on the fastest engine that takes it
    engine: torch
    precision: fp32
    speculate:
      draft: &draft HuggingFaceTB/SmolLM2-135M-Instruct  # at full size: google/gemma-2-2b
      ngram: false  # every guess is the draft's
  assisted:  # transformers' own assisted generation
    engine: torch
    precision: fp32
    speculate: {draft: *draft, assisted: true}

workloads:
  grid:  # a point past the model's context is `unsupported`
    prompt_tokens: [32, 128]  # at full size: [64, 2048]
    new_tokens: [8, 24]       # at full size: [64, 2048]

measure: {warmup: 1, repeats: 3}  # at full size: {warmup: 3, repeats: 5}

# These keep the example short. Remove them for a real decision.
quality: {max_positions: 256}
confirm: false
