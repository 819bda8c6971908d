# Which is the cheapest model that sorts support tickets well enough?
# Read the first lines of the summary, then outputs.csv. docs/choose.md has the rules.
#
#     gensweep run examples/ticket_triage.yaml

models:
  smol: HuggingFaceTB/SmolLM2-135M-Instruct
  t5-small: google/flan-t5-small
  t5-base: google/flan-t5-base

datasets:
  tickets:
    path: tickets.csv  # 90 invented tickets, model-labelled; .xlsx works too
    template: |-
      Support ticket: {Ticket}

      Which team should handle this ticket: billing, technical or account? Answer with one word.
    reference: Expected category
    metric: label
    score_sample: 90   # records scored
    sample: 8          # of which these are timed

variants:  # the first is each model's baseline
  transformers: {engine: torch}
  ct2: {engine: ctranslate2, precision: fp32}

workloads:
  triage:
    dataset: tickets
    max_new_tokens: 12
    batch_size: 8          # with a list, `cost` also chooses the batch size
    objective: cost
    # min_task_score: 0.6  # without a floor, a clearly worse model is not chosen

price_per_hour: 0.10  # what this machine costs

# These keep the example short. Remove them for a real decision.
measure: {warmup: 1, repeats: 3}
quality: {max_positions: 256}
confirm: false
