"""The columns of results.csv and samples.csv. The docs' tables are generated from these."""

from dataclasses import dataclass, field
from typing import Any

USUAL_LENGTH = (0.9, 1.1)  # a `length_ratio` outside these is worth a remark


def define_column(meaning: str, default: Any = None) -> Any:
    """A column that is empty until it is measured."""
    return field(default=default, metadata={"meaning": meaning})


@dataclass
class Row:
    """One cell: a model, a variant point and a workload point."""

    cell_id: str = define_column("A stable id: a digest of what the cell means, not of its names.")
    model: str = define_column("The model's key in the config.")
    variant: str = define_column("The variant's key in the config.")
    workload: str = define_column("The workload's key in the config.")
    variant_label: str = define_column("The variant's key, with the value of each of its axes.")
    workload_label: str = define_column("The workload's key, with the value of each of its axes.")
    baseline: bool = define_column("Whether this is the model's baseline.", False)

    engine: str = define_column("The engine's name, or the plug-in's file and class.")
    precision: str = define_column("The precision asked for.")
    scheme: str | None = define_column(
        "Exactly how weights and activations are stored and computed."
    )
    quantized_share: float | None = define_column("The share of matrix-multiply weights quantized.")
    device: str = define_column("The device asked for.")
    threads: int | None = define_column("CPU threads given to the engine.")
    speculate: str | None = define_column("The kind of speculation, with its draft.")
    prompt_tokens: float | None = define_column("Tokens per prompt; the mean on dataset rows.")
    new_tokens: float | None = define_column("Tokens per output; the mean on dataset rows.")
    batch_size: int = define_column("Sequences per call.")
    num_beams: int = define_column("Beams per sequence.")
    concurrency: int | None = define_column(
        "Users at once; after `search`, the most within limits."
    )
    request_rate: float | None = define_column("Requests a second; after `search`, the same.")
    hardware: str | None = define_column("The processor, cores and GPU that ran the cell.")
    gpu: str | None = define_column("The GPU, or the MIG slice, that the engine used.")
    versions: str | None = define_column(
        "The engine's libraries and Python, as its process read them."
    )
    allocation: str | None = define_column(
        "On a cluster, what the job held: its `node` or its `gpu`."
    )

    status: str = define_column("`ok`, `unsupported` (the engine cannot do this cell) or `failed`.")
    reason: str | None = define_column("Why the status is not `ok`.")
    disturbed: bool | None = define_column(
        "Other load or a stop disturbed a call of this cell or of its baseline, even when retaken."
    )
    slowing: bool | None = define_column("Later passes were clearly slower than earlier ones.")
    measured_at: str | None = define_column("When the cell was timed, in UTC.")
    samples: int | None = define_column("Timed calls that count.")
    prompts: int | None = define_column("Distinct prompts.")
    truncated_prompts: int | None = define_column("Prompts shortened to fit `max_input_tokens`.")
    output_tokens: float | None = define_column("Tokens produced in one pass over the prompts.")
    cut_off_outputs: int | None = define_column(
        "Outputs that the token limit ended, on dataset rows."
    )
    unanswered_outputs: int | None = define_column("Of those, the ones still in a thinking block.")
    length_ratio: float | None = define_column("`output_tokens` ÷ the baseline's.")

    tokens_per_s: float | None = define_column("Output tokens ÷ wall time, prefill included.")
    tokens_per_s_low: float | None = define_column("The low end of its 95% interval.")
    tokens_per_s_high: float | None = define_column("The high end of its 95% interval.")
    ttft_ms: float | None = define_column("Median time from the call's start to its first token.")
    ttft_p95_ms: float | None = define_column("Its 95th percentile over prompts.")
    ttft_p95_ms_low: float | None = define_column("Under load: the low end of its 95% interval.")
    ttft_p95_ms_high: float | None = define_column("Under load: the high end of its 95% interval.")
    ttft_p99_ms: float | None = define_column("Under load: its 99th percentile, from 299 requests.")
    tpot_ms: float | None = define_column("Median of (last − first token time) ÷ (tokens − 1).")
    tpot_p95_ms: float | None = define_column("Its 95th percentile over prompts.")
    itl_p95_ms: float | None = define_column("Under load: the 95th percentile gap between chunks.")
    latency_ms: float | None = define_column("Median time of a whole call or, under load, request.")
    latency_ms_low: float | None = define_column("Under load: the low end of its 95% interval.")
    latency_ms_high: float | None = define_column("Under load: the high end of its 95% interval.")
    latency_p95_ms: float | None = define_column("Its 95th percentile over batches of prompts.")
    seconds_per_token: float | None = define_column("1 ÷ `tokens_per_s`.")
    decode_tokens_per_s: float | None = define_column(
        "The rate after the first token, over the batch."
    )
    bandwidth_share: float | None = define_column(
        "Weight bytes read per second of decoding ÷ the device's measured memory bandwidth."
    )
    energy_j_per_token: float | None = define_column(
        "The whole GPU's energy ÷ output tokens, in joules."
    )
    requests_per_s: float | None = define_column("Sequences finished per second (rollouts/s).")
    refresh_every: int | None = define_column("Requests between two adapters.")
    refresh_s: float | None = define_column("Mean time from a new adapter to a ready engine.")
    amortized_tokens_per_s: float | None = define_column(
        "`tokens_per_s` with `refresh_s` added once per `refresh_every` requests."
    )
    amortized_tokens_per_s_low: float | None = define_column("The low end of its 95% interval.")
    amortized_tokens_per_s_high: float | None = define_column("The high end of its 95% interval.")
    amortized_requests_per_s: float | None = define_column("The same for `requests_per_s`.")
    requests: int | None = define_column("Under load: timed requests.")
    error_share: float | None = define_column("The share of those that ended in any error.")
    meets_limits: bool | None = define_column(
        "Whether its latencies, errors and queue were allowed."
    )
    goodput_per_s: float | None = define_column("Requests a second that met every latency limit.")
    goodput_per_s_low: float | None = define_column("The low end of its 95% interval.")
    goodput_per_s_high: float | None = define_column("The high end of its 95% interval.")
    cached_share: float | None = define_column("The share of prompt tokens from a server's cache.")
    client_lag_ms: float | None = define_column("How late the client itself ran: 95th percentile.")
    price_per_hour: float | None = define_column("The variant's own, or else the sweep's.")
    cost_per_1k_requests: float | None = define_column("From `price_per_hour`.")
    cost_per_million_tokens: float | None = define_column("From `price_per_hour`.")

    export_s: float | None = define_column("Time to export the artifact, beside other jobs.")
    load_s: float | None = define_column("Time to import the engine and load the artifact.")
    first_call_s: float | None = define_column(
        "The cell's first call, before any warm-up of its shape."
    )
    peak_rss_mb: float | None = define_column(
        "The engine process's peak resident memory in this cell."
    )
    peak_vram_mb: float | None = define_column(
        "The engine's peak device memory in this cell, its context and reserve included."
    )
    artifact_mb: float | None = define_column("The artifact's size on disk, with its draft's.")

    top1_agreement: float | None = define_column(
        "Share of positions with the source model's top token."
    )
    top1_low: float | None = define_column("The low end of its 95% interval.")
    top1_high: float | None = define_column("The high end of its 95% interval.")
    kl: float | None = define_column("Mean KL divergence from the source model, in nats.")
    logprob_error_mean: float | None = define_column(
        "With `logprobs`: a token's mean absolute difference from the source model's, in nats."
    )
    logprob_error_max: float | None = define_column("The largest such difference.")
    logprob_clipped_share: float | None = define_column(
        "The share of tokens whose importance ratio, source ÷ cell, is outside 0.8 to 1.2."
    )
    identical_outputs: float | None = define_column(
        "Share of greedy outputs equal to the source's."
    )
    gross_error_outputs: int | None = define_column("Judged outputs with a gross error.")
    gross_error_tokens: int | None = define_column("Tokens that are gross errors.")
    quality_positions: int | None = define_column("Positions behind `top1_agreement`.")
    quality_prompts: str | None = define_column(
        "Which prompts were judged: timed, more, or built-in."
    )
    reference_precision: str | None = define_column("The precision in which the source model ran.")
    control_top1: float | None = define_column(
        "Share of positions where the adapter changes no choice."
    )
    adapter_kept: float | None = define_column(
        "Share of the adapter's changed top tokens that survive."
    )
    divergence_gap: float | None = define_column(
        "The largest logit gap between the source's choice and a token of the cell's greedy "
        "outputs; 0 if they are the source's own."
    )
    task_score: float | None = define_column("Mean score against the dataset's references, 0 to 1.")
    task_score_low: float | None = define_column("The low end of its 95% interval.")
    task_score_high: float | None = define_column("The high end of its 95% interval.")
    scored_records: int | None = define_column("Records behind `task_score`, timed or not.")
    task_drop: float | None = define_column("The baseline's `task_score` − this cell's.")
    quality_gate: str | None = define_column("`pass`, `fail` or `unclear`.")

    acceptance_rate: float | None = define_column("Draft tokens accepted ÷ proposed.")
    tokens_per_step: float | None = define_column("Output tokens per step of the target model.")

    speedup: float | None = define_column(
        "`tokens_per_s` ÷ the baseline's; with `refresh_every`, of the amortized rates."
    )
    request_speedup: float | None = define_column("The same for `requests_per_s`.")
    confirmed_speedup: float | None = define_column(
        "Confirmed cells: the same ratio, in paired rounds."
    )
    speedup_low: float | None = define_column(
        "Confirmed cells: the low end of that one's 95% interval."
    )
    speedup_high: float | None = define_column("Confirmed cells: the high end of its 95% interval.")
    verdict: str | None = define_column("Confirmed cells: `faster`, `slower`, `same` or `unclear`.")
    recommended: bool = define_column("The cell to use for this model and workload point.", False)
    chosen: bool = define_column("The cell to use for this workload point, over all models.", False)
    why_not: str | None = define_column("What ruled the cell out.")


@dataclass
class SampleRow:
    """One call, warm-ups and retaken calls included."""

    cell_id: str = define_column("The cell.")
    phase: str = define_column(
        "`warmup`, `timed`, `retaken` (disturbed, and not counted), `search` or `confirm`."
    )
    round: int = define_column("The pass over the prompts, or the confirm round, from 0.")
    batch: int = define_column("Which batch of prompts, from 0.")
    started_s: float = define_column("Seconds since the cell's first call began.")
    sequences: int = define_column("Sequences in the call.")
    prompt_tokens: int = define_column("Prompt tokens in the call, without padding.")
    output_tokens: int = define_column("Tokens produced.")
    latency_ms: float = define_column("The whole call.")
    ttft_ms: float | None = define_column("Start to first token.")
    tokens_per_s: float = define_column("`output_tokens` ÷ the call's time.")
    other_load: float = define_column(
        "Cores that other processes used, or the host stole, meanwhile."
    )
    disturbed: bool = define_column("Whether that was too much.")
    load: float | None = define_column("Under load, where a row is one request: the users or rate.")
    error: str | None = define_column("Why that request failed.")


LIMITABLE = tuple(
    name
    for name in Row.__dataclass_fields__
    if name.endswith(("_ms", "_mb"))
    or name
    in (
        "load_s",
        "first_call_s",
        "seconds_per_token",
        "energy_j_per_token",
        "cost_per_million_tokens",
        "cost_per_1k_requests",
        "error_share",
        "kl",
        "refresh_s",
        "logprob_error_mean",
        "logprob_error_max",
        "logprob_clipped_share",
    )
)
