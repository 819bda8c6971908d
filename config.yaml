# The default sweep. Copy it, and run `snakemake --cores 4 --configfile my.yaml`; your file replaces
# this one. Paths start at the file's directory. docs/configuration.md lists every key.
name: default  # results go to results/<name>/, so change this in a copy

models:
  smol: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id or a directory

datasets:
  mixed: {path: prompts.jsonl, sample: 4, seed: 168}  # chat, code, summarising and SQL

variants:  # the first is the baseline; a list is an axis
  transformers: {engine: torch, precision: fp32}
  onnx: {engine: onnxruntime, precision: [int8, int4]}
  openvino: {engine: openvino, precision: int8}

workloads:
  chat: {dataset: mixed, max_new_tokens: 32}  # ends at end-of-sequence, as in real use
  grid: {prompt_tokens: 128, new_tokens: [16, 64]}  # exact lengths

# Shorter than the defaults, so that a first run takes minutes. Remove both for a real decision.
measure: {max_seconds: 8}
quality: {level: strict, max_positions: 2048}
