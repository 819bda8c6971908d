# Which server holds the most users within our latency limits?
#
#     gensweep run examples/servers.yaml
#
# llama-server and ollama must be on PATH. docs/servers.md says how to install them.
models:
  smol: HuggingFaceTB/SmolLM2-135M-Instruct

datasets:
  prompts: {path: ../prompts.jsonl, sample: 8}

variants:
  transformers: {engine: transformers-serve}
  llama: {engine: llama-server, precision: q8_0, options: {parallel: [1, 8]}}
  ollama: {engine: ollama, precision: q8_0, options: {parallel: 8}}

workloads:
  capacity:
    dataset: prompts
    max_new_tokens: 24
    concurrency: search  # or fixed loads, such as [1, 8, 32]
    constraints: {ttft_p95_ms: 1500, tpot_p95_ms: 120}
