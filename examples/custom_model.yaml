# Your own implementation of a model against transformers': is it faster, and is it right?
# Read `speedup`, `top1_agreement` and `identical_outputs`.
#
#     gensweep run examples/custom_model.yaml

models:
  llama: HuggingFaceTB/SmolLM2-135M-Instruct  # at full size: a 7B Llama

datasets:
  two: {prompts: ["Once upon a time", "The three primary colours of light are"]}

variants:  # the first is the baseline
  transformers: {engine: torch, precision: fp32}
  mine: {engine: my_engine.py:MyEngine, precision: fp32}  # a Llama with its own decode loop
  # The same class under another version of torch:
  # older: {engine: my_engine.py:MyEngine, precision: fp32, python: old_venv/bin/python}

workloads:
  batch: {dataset: two, chat_template: false, batch_size: 2, max_new_tokens: 64}

# These keep the example short. Remove them for a real decision.
measure: {warmup: 1, repeats: 3}
quality: {max_positions: 512}
confirm: false
