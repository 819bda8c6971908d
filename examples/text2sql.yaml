# Text-to-SQL rollouts for an RL loop: how many a second, at fp32 and quantized?
# Read `requests_per_s` (rollouts/s), `task_score` and `truncated_prompts`.
#
#     gensweep run examples/text2sql.yaml

models:
  t5: google/flan-t5-small  # never trained on SQL, so expect a task score of 0
  # At full size, with a LoRA adapter that is merged once for every variant:
  # t5: {source: Salesforce/codet5-base, adapter: adapters/sql, allow_pickle: true}

datasets:
  spider:
    path: spider_sample/dev.json     # at full size: Spider's dev.json
    schemas: spider_sample/database  # SQLite files, or Spider's tables.json
    sample: 128                      # a smaller file gives all of its records: 16 here
    seed: 42
    metric: sql_execution            # the same rows as the reference query; needs SQLite files

variants:  # the first is the baseline
  fp32: {engine: torch, precision: fp32}
  dynamic: {engine: torch, precision: [int8_dynamic, int8_decoder_dynamic]}
  ct2: {engine: ctranslate2, precision: [fp32, int8]}
  # peft: {engine: torch, merge_adapter: false}  # with an adapter: what a training loop runs
  # earlier: {engine: torch, precision: int8_dynamic, artifact: exported/int8}  # exports nothing

workloads:
  beams:
    dataset: spider
    chat_template: false
    num_beams: 4
    max_new_tokens: 64
    max_input_tokens: 512  # shortens the schema, never the question
    batch_size: 8
  # Several sampled rollouts from each prompt:
  # sampled: {dataset: spider, temperature: 1.0, samples_per_prompt: 4, batch_size: 16}
  # With their log-probabilities, and new weights every 512 rollouts (docs/rollouts.md):
  # ppo: {dataset: spider, temperature: 1.0, batch_size: 16, logprobs: true, refresh_every: 512}

# These keep the example short. Remove them for a real decision.
measure: {warmup: 1, repeats: 2}
quality: {max_positions: 512}
confirm: false
