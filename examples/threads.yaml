# How many threads are worth having? Reading the prompt is bound by arithmetic, and decoding by
# memory bandwidth, so compare `ttft_ms` and `decode_tokens_per_s` apart.
#
#     gensweep run examples/threads.yaml

models:
  smol: HuggingFaceTB/SmolLM2-135M-Instruct

variants:  # the first point, one thread, is the baseline
  onnx: {engine: onnxruntime, precision: int8, threads: [1, 2]}  # go on to your number of cores

workloads:
  grid: {prompt_tokens: [32, 256], new_tokens: 32}

measure: {max_seconds: 10}
quality: false  # every cell runs the same artifact
