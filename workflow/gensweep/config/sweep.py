"""The whole config file."""

import math
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_serializer, model_validator

from gensweep.config.dataset import Dataset
from gensweep.config.fields import (
    Count,
    InvalidKey,
    NonNegative,
    Positive,
    Section,
    Share,
    allow_keywords,
    check_choice,
    resolve_config_path,
)
from gensweep.config.levels import LEVELS
from gensweep.config.model import ModelOrSource
from gensweep.config.variant import Variant
from gensweep.config.workload import Workload

Warmups = Annotated[int, Field(ge=0)]
Requests = Annotated[Count, Field(le=100_000)]


class Measure(Section):
    """How long each cell is timed."""

    warmup: Annotated[Warmups | None, allow_keywords({"auto": None}, Warmups | Literal["auto"])] = (
        Field(default=None, description="Calls before timing; auto: until they are steady.")
    )
    repeats: Annotated[Count | None, allow_keywords({"auto": None}, Count | Literal["auto"])] = (
        Field(
            default=None,
            description="Passes over all prompts; auto: until `target_ci` or `max_seconds`.",
        )
    )
    target_ci: Annotated[Positive, Field(lt=1)] = Field(
        default=0.03, description="Half-width of the tokens/s interval, as a share."
    )
    min_seconds: NonNegative = Field(
        default=0, description="Time at least this long, to see throttling."
    )
    max_seconds: Positive = Field(
        default=60, description="Stop repeating after this; drops no prompt."
    )
    call_timeout: Positive = Field(
        default=1800, description="Seconds after which a call counts as hung."
    )
    requests: Annotated[
        Requests | None, allow_keywords({"auto": None}, Requests | Literal["auto"])
    ] = Field(
        default=None, description="Timed requests of each load point; auto: what its limits need."
    )
    max_endpoint_requests: Count = Field(
        default=5000, description="Most requests that one run sends to a `url`."
    )
    max_other_load: Annotated[
        Positive | None, allow_keywords({"auto": None}, Positive | Literal["auto"])
    ] = Field(
        default=None, description="Cores that others may use; auto: 6% of them, 0.75 at most."
    )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.min_seconds > self.max_seconds:
            raise InvalidKey(
                ("min_seconds",), f"is above max_seconds ({self.max_seconds:g}); raise it"
            )
        if self.min_seconds and self.repeats:
            raise InvalidKey(("min_seconds",), "contradicts a fixed `repeats`; remove one of them")
        return self


class Quality(Section):
    """The gate that a variant must clear to be recommended."""

    level: Literal["strict", "balanced"] = Field(
        default="strict", description="`balanced` admits a good 4-bit model."
    )
    min_top1: Annotated[NonNegative, Field(lt=1)] = Field(
        default=LEVELS["strict"].min_top1,
        description="Least top-1 agreement with the source model; 0.88 when `balanced`.",
    )
    max_kl: Positive | None = Field(
        default=None, description="Most KL divergence from it, in nats."
    )
    max_task_drop: Share | None = Field(
        default=None,
        description="Most `task_score` lost to the baseline; by default a clear loss fails.",
    )
    max_positions: Annotated[int, Field(ge=64, le=100_000)] = Field(
        default=4096, description="Positions of a cell at which no more evidence is collected."
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_level(cls, data: Any) -> Any:
        level = LEVELS.get(str(data.get("level"))) if isinstance(data, dict) else None
        return {"min_top1": level.min_top1, **data} if level else data

    @model_validator(mode="after")
    def _check_attainable(self) -> Self:
        needed = math.ceil(math.log(0.025, self.min_top1)) if self.min_top1 else 0  # with no miss
        if self.max_positions < needed:
            raise ValueError(
                f"{self.max_positions} positions cannot show an agreement of {self.min_top1:g}; "
                f"raise max_positions well above {needed}, or lower min_top1"
            )
        return self


def _check_directory_name(name: str) -> str:
    if not name.strip() or name.startswith(".") or len(name.encode()) > 200:
        raise ValueError("names a directory in results/: use 1 to 200 bytes, with no leading dot")
    if re.search(r"[/\\\x00-\x1f\x7f]", name):
        raise ValueError("names a directory in results/: remove slashes and control characters")
    if name.lower() == "cache":
        raise ValueError("would collide with results/cache; set another `name`")
    return name


def _check_not_keyword(variants: Any) -> Any:
    """`validate_config` has replaced `auto` by now, so any other word is a mistake."""
    if isinstance(variants, str):
        raise ValueError("should be `auto`, or a mapping such as `base: {engine: torch}`")
    return variants


Variants = Annotated[dict[str, Variant], Field(min_length=1)]


class Sweep(Section):
    """A gensweep config."""

    name: Annotated[str, AfterValidator(_check_directory_name)] = Field(
        "sweep", description="Results go to `results/<name>/`; default: this file's stem."
    )
    cache_dir: Annotated[Path, AfterValidator(resolve_config_path)] | None = Field(
        None, description="Stage outputs; default: results/cache in the working directory."
    )
    models: dict[str, ModelOrSource] = Field(min_length=1, description="What to measure.")
    datasets: dict[str, Dataset] = Field({}, description="Where prompts come from.")
    variants: Annotated[
        Variants,
        BeforeValidator(_check_not_keyword, json_schema_input_type=Variants | Literal["auto"]),
    ] = Field(description="The first is the baseline. auto: the candidates of `gensweep tune`.")
    workloads: dict[str, Workload] = Field(min_length=1, description="What to generate.")
    measure: Measure = Field(Measure(), description="Warm-ups, repeats and time limits.")
    quality: Annotated[
        Quality | None, allow_keywords({"false": None, "true": {}}, Quality | bool)
    ] = Field(Quality(), description="The quality gate, which is on unless this is false.")
    confirm: bool = Field(True, description="Rerun the baseline and the winners in paired rounds.")
    price_per_hour: Positive | None = Field(None, description="What this machine costs.")

    @field_serializer("quality", mode="wrap")
    def _serialize_quality(self, quality: Quality | None, serialize: Any) -> Any:
        return serialize(quality) if quality else False

    @model_validator(mode="after")
    def _check_draft_names(self) -> Self:
        """A bare word may be an old Hub id such as gpt2, unless it is nearly a name from here."""
        names = ["self", *self.models]
        for key, variant in self.variants.items():
            for index, speculate in enumerate(variant.speculate):
                draft = speculate.draft.source if speculate and speculate.draft else "self"
                if "/" not in draft and get_close_matches(draft.lower(), names, cutoff=0.75):
                    check_choice(
                        draft, names, "model", "variants", key, "speculate", index, "draft"
                    )
        return self

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        for section in ("variants", "workloads"):
            for key, item in getattr(self, section).items():
                for model in item.models or ():
                    check_choice(model, self.models, "model", section, key, "models")
        for key, workload in self.workloads.items():
            for dataset in filter(None, workload.dataset):
                check_choice(dataset, self.datasets, "dataset", "workloads", key, "dataset")
        for key, variant in self.variants.items():
            if any(variant.artifact) and len(variant.models or self.models) > 1:
                raise InvalidKey(
                    ("variants", key, "artifact"), "holds one model; name it in `models`"
                )
        return self
