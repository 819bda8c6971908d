"""The `workloads:` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from gensweep.config.fields import (
    Axis,
    ConfigPath,
    Count,
    InvalidKey,
    NonNegative,
    Positive,
    Section,
    Seed,
    Share,
    allow_keywords,
    check_choice,
    convert_to_list,
)
from gensweep.core.columns import LIMITABLE

DEFAULT_NEW_TOKENS = 64
LOAD_ONLY = {"ttft_p99_ms", "itl_p95_ms", "error_share", "client_lag_ms"}
Length = Annotated[Count, Field(le=131_072)]
Rows = Annotated[Count, Field(le=4096)]
SEARCH = "search"


def _allow_search(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """So that an error describes the number alone, and not a union."""
    return SEARCH if str(value).lower() == SEARCH else validate(value)


Users = Annotated[
    Rows | None,
    WrapValidator(_allow_search, json_schema_input_type=Rows | Literal["search"]),
    PlainSerializer(lambda value: value),
]
Rate = Annotated[
    Annotated[Positive, Field(le=10_000)] | None,
    WrapValidator(_allow_search, json_schema_input_type=Positive | Literal["search"]),
    PlainSerializer(lambda value: value),
]
StopString = Annotated[str, Field(min_length=1, max_length=1000)]
ChatTemplate = Annotated[bool | None, allow_keywords({"auto": None}, bool | Literal["auto"])]


class Workload(Section):
    """What is asked of a model. A list in place of a value is an axis."""

    dataset: Axis[str | None] = Field([None], description="A key of `datasets`.")
    max_new_tokens: Axis[Length | None] = Field(
        [None], description="Stop here, or at end-of-sequence; default 64."
    )
    prompt_tokens: Axis[Length | None] = Field(
        [None], description="Exact prompt length, cut from built-in text or from `dataset`."
    )
    new_tokens: Axis[Length | None] = Field([None], description="Exact output length.")
    max_input_tokens: Axis[Length | None] = Field([None], description="Shorten longer prompts.")
    max_total_tokens: Axis[Length | None] = Field([None], description="Prompt and output together.")
    batch_size: Axis[Rows] = Field([1], description="Sequences per call.")
    samples_per_prompt: Axis[Rows] = Field([1], description="Rollouts drawn from each prompt.")
    num_beams: Axis[Annotated[Count, Field(le=64)]] = Field([1], description="Beam search.")
    temperature: Axis[NonNegative] = Field([0.0], description="0 is greedy.")
    top_k: Axis[Annotated[int, Field(ge=0)]] = Field([0], description="0 is off.")
    top_p: Axis[Share] = Field([1.0], description="0 and 1 are off.")
    repetition_penalty: Axis[Positive] = Field([1.0], description="1 is off.")
    seed: Axis[Seed] = Field([0], description="Seeds sampling.")
    logprobs: Axis[bool] = Field([False], description="Also return each token's log-probability.")
    refresh_every: Axis[Count | None] = Field(
        [None], description="Count the time to load a new adapter once per this many requests."
    )
    chat_template: Axis[ChatTemplate] = Field(
        [None], description="auto: dataset prompts get the model's template, if it has one."
    )
    concurrency: Axis[Users] = Field(
        [None], description="Users of a server, each with one request at a time; or `search`."
    )
    request_rate: Axis[Rate] = Field(
        [None], description="Poisson requests a second to a server; or `search`."
    )
    json_schema: Axis[ConfigPath | None] = Field(
        [None], description="A JSON Schema file that a server's replies must follow."
    )
    stop: Annotated[
        list[StopString], BeforeValidator(convert_to_list, json_schema_input_type=list[str] | str)
    ] = Field(
        [],
        max_length=16,
        description="Strings that end an output, and are left out of it. No axis.",
    )
    objective: Literal["latency", "throughput", "cost"] = Field(
        "latency", description="What is optimized. `throughput` and `cost` choose the batch size."
    )
    min_task_score: Annotated[float, Field(gt=0, lt=1)] | None = Field(
        None, description="A floor that the task score's whole 95% interval must clear."
    )
    constraints: dict[str, Positive] = Field({}, description="Upper limits on result columns.")
    models: Axis[str] | None = Field(None, description="Apply to these models only.")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for column in self.constraints:
            check_choice(column, LIMITABLE, "column", "constraints", column)
        grid, sampled = any(self.prompt_tokens), any(self.temperature)
        if not all(self.prompt_tokens) and not all(self.dataset):
            raise ValueError("needs prompts: add `dataset`, or `prompt_tokens` with `new_tokens`")
        if grid and not all(self.new_tokens):
            raise InvalidKey(("prompt_tokens",), "makes a grid of exact lengths; add `new_tokens`")
        exact = "contradicts the exact length in `{}`; remove one of them"
        greedy = "has no effect on greedy decoding; add `temperature`, such as 1.0"
        clashes = {
            "max_new_tokens": any(self.new_tokens) and exact.format("new_tokens"),
            "max_total_tokens": any(self.new_tokens) and exact.format("new_tokens"),
            "stop": any(self.new_tokens) and exact.format("new_tokens"),
            "max_input_tokens": grid and exact.format("prompt_tokens"),
            "chat_template": grid and exact.format("prompt_tokens"),
            "top_k": not sampled and greedy,
            "top_p": not sampled and greedy,
        }
        if self.min_task_score and grid:
            raise InvalidKey(
                ("min_task_score",), "needs a dataset's own prompts; remove it or `prompt_tokens`"
            )
        for key, message in clashes.items():
            if message and any(v for v in getattr(self, key) if (key, v) != ("top_p", 1)):
                raise InvalidKey((key,), message)
        if max(self.samples_per_prompt) > 1 and not sampled:
            raise InvalidKey(("samples_per_prompt",), "would repeat one output; add `temperature`")
        if max(self.num_beams) > 1 and self.stop:
            raise InvalidKey(("stop",), "cannot go with `num_beams`; remove one of them")
        if max(self.num_beams) > 1 and sampled:
            raise InvalidKey(
                ("num_beams",), "cannot go with `temperature`; make a workload for each"
            )
        return self

    @model_validator(mode="after")
    def _check_rollouts(self) -> Self:
        for key in ("num_beams", "repetition_penalty") if any(self.logprobs) else ():
            if set(getattr(self, key)) != {1}:
                raise InvalidKey(("logprobs",), f"cannot go with `{key}`; remove one of them")
        for key in ("logprobs", "refresh_every"):
            if any(getattr(self, key)) and any(self.concurrency + self.request_rate):
                raise InvalidKey((key,), "is measured on engines, and a load on servers; remove it")
        for name in self.constraints:
            if name == "refresh_s" and not all(self.refresh_every):
                raise InvalidKey(("constraints", name), "needs `refresh_every`")
            if name.startswith("logprob_") and not all(self.logprobs):
                raise InvalidKey(("constraints", name), "needs `logprobs: true`")
        return self

    @model_validator(mode="after")
    def _check_load(self) -> Self:
        keys = [key for key in ("concurrency", "request_rate") if any(getattr(self, key))]
        if len(keys) > 1:
            raise InvalidKey((keys[1],), "cannot go with `concurrency`; make a workload for each")
        for key in keys:
            if max(self.batch_size) > 1:
                raise InvalidKey(
                    ("batch_size",), f"is the server's choice under `{key}`; remove it"
                )
            if SEARCH in getattr(self, key) and not any(
                name.endswith("_ms") for name in self.constraints
            ):
                raise InvalidKey(
                    (key,), "needs a latency limit, such as `constraints: {ttft_p95_ms: 500}`"
                )
        for name in sorted(self.constraints.keys() & LOAD_ONLY) if not keys else ():
            raise InvalidKey(("constraints", name), "needs `concurrency` or `request_rate`")
        if any(self.json_schema) and any(self.new_tokens):
            raise InvalidKey(("json_schema",), "contradicts the exact length in `new_tokens`")
        return self
