# Code generation from one prompt file: fp16 against 8-bit weights.
# Read `seconds_per_token` and `prompt_tokens`; the code is in the report and in results.json.
# On a CPU both precisions are slow. code_generation_13b.yaml has the full size, for a GPU.
#
#     gensweep run examples/code_generation.yaml

models:
  coder: HuggingFaceTB/SmolLM2-135M-Instruct  # at full size: CodeGeeX-13B

datasets:
  file: {path: code_prompt.txt}  # the whole file is one prompt

variants:  # the first is the baseline; add `device: cuda` to both for a GPU
  half: {engine: torch, precision: fp16}
  weight_only: {engine: torch, precision: int8}  # on CUDA: [int8, int4]

workloads:
  greedy:
    dataset: file
    chat_template: false
    max_total_tokens: 160  # prompt included; at full size: 2048
  sampled:  # the prompt is repeated to fill the batch, and each row ends in its own time
    dataset: file
    chat_template: false
    max_total_tokens: 160
    batch_size: 2
    temperature: 0.8
    top_k: 100
    top_p: 0.95
    seed: 1234

# These keep the example short. Remove them for a real decision.
measure: {warmup: 1, repeats: 2}
quality: {max_positions: 256}
confirm: false
