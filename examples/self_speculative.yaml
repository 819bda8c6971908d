# Self-speculative decoding: an int4 copy of the model guesses up to 8 tokens, stopping early when
# it is unsure, and the model checks them in one step.
# Read `output_tokens`, `latency_ms`, `ttft_ms` and `acceptance_rate`; the text is in the report.
#
#     gensweep run examples/self_speculative.yaml

models:
  # At full size: bigcode/starcoder. A model that ships its own code needs
  # {source: ..., trust_remote_code: true}.
  coder: HuggingFaceTB/SmolLM2-360M-Instruct

datasets:
  code: {prompts: ["class LinkedList:\n    def __init__(self):\n"]}

variants:  # the first is the baseline; at full size both are bf16, which few CPUs compute natively
  plain: {engine: torch, precision: fp32}
  drafted: {engine: torch, precision: fp32, speculate: self}

workloads:
  complete: {dataset: code, chat_template: false, max_new_tokens: 128}

# These keep the example short. Remove them for a real decision.
measure: {warmup: 1, repeats: 2}
quality: {max_positions: 256}
confirm: false
