"""The `datasets:` section."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from gensweep.config.fields import (
    ConfigPath,
    Count,
    InvalidKey,
    Section,
    Seed,
    allow_keywords,
    check_choice,
    resolve_config_path,
    resolve_existing_path,
)

FieldOrFalse = Annotated[
    str | Literal[False], allow_keywords({"false": False}, str | Literal[False])
]
METRICS = ("exact_match", "chrf", "sql_execution", "label", "final_number", "json_match")
DEFAULT_TIMED_RECORDS = 64  # beside `score_sample`; enough for a 95th percentile


def _resolve_metric(metric: str, info: ValidationInfo) -> str:
    """A built-in metric's name, or `file.py:function` with an absolute path."""
    if ":" not in metric and not metric.endswith(".py"):
        check_choice(metric, METRICS, "metric")
        return metric
    file, _, function = metric.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise ValueError("should name a file and its function, as in my_metric.py:score")
    return f"{resolve_existing_path(Path(file), info)}:{function}"


Metric = Annotated[
    str,
    AfterValidator(_resolve_metric),
    WithJsonSchema(
        {
            "anyOf": [
                {"enum": list(METRICS), "type": "string"},
                {"pattern": r"\.py:\w+$", "type": "string"},
            ]
        }
    ),
]


class Dataset(Section):
    """Where prompts come from: one of `path`, `prompts` and `hub`."""

    path: ConfigPath | None = Field(None, description="A prompt file.")
    prompts: list[str] | None = Field(None, min_length=1, description="The prompts themselves.")
    hub: str | None = Field(None, description="A Hugging Face dataset's name, or its directory.")
    subset: str | None = Field(None, description="The `hub` dataset's configuration.")
    split: str | None = Field(
        None, description="Its split; default: the only one, or test, validation or train."
    )
    revision: str | None = Field(None, description="Its branch, tag or commit.")
    per_line: bool | None = Field(None, description="A text file holds one prompt per line.")
    sample: Count | None = Field(None, description="Records to draw; default: all of them.")
    score_sample: Annotated[Count, Field(le=100_000)] | None = Field(
        None, description="Records to score, of which `sample` (then 64 by default) are timed."
    )
    seed: Seed = Field(42, description="Decides which records are drawn.")
    field: str | None = Field(None, description="The field that holds the prompt.")
    template: str | None = Field(None, description="Builds the prompt from `{field}` names.")
    system: str | None = Field(None, description="A system message for every record.")
    system_file: ConfigPath | None = Field(None, description="A text file that holds it.")
    reference: FieldOrFalse | None = Field(
        None, description="The field that holds the right answer; false for none."
    )
    records: str | None = Field(
        None, description="The JSON key of the records, such as `data.test`."
    )
    sheet: str | None = Field(
        None, description="The workbook's sheet; default: the only one with a prompt column."
    )
    schemas: ConfigPath | None = Field(None, description="tables.json, or SQLite files' directory.")
    databases: ConfigPath | None = Field(None, description="SQLite files for `sql_execution`.")
    metric: Metric | None = Field(
        None, description="How outputs are scored, or `my_metric.py:score`; default: chrf."
    )

    @field_validator("hub")
    @classmethod
    def _resolve_hub_directory(cls, hub: str | None, info: ValidationInfo) -> str | None:
        """A directory becomes an absolute path, which no name on the Hub is."""
        if hub is None:
            return None
        directory = resolve_config_path(hub, info)
        if directory.is_dir():
            return str(directory)
        if directory.is_file():
            raise ValueError(f"{directory} is a file; give it as path")
        if info.context and hub.startswith((".", "/", "~")):
            raise ValueError(f"{directory} does not exist (paths start at the config's directory)")
        return hub

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if sum(source is not None for source in (self.path, self.prompts, self.hub)) != 1:
            raise ValueError("give exactly one of path, prompts and hub")
        if self.field and self.template:
            raise ValueError("field and template both say what the prompt is; keep one")
        return self

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.hub is None and (self.subset or self.split or self.revision):
            raise ValueError("subset, split and revision apply only with hub; remove them")
        if self.path is None and (self.records or self.per_line is not None):
            raise ValueError("records and per_line apply only with path; remove them")
        if self.path is None and self.sheet:
            raise ValueError("sheet applies only with path; remove it")
        if self.system is not None and self.system_file is not None:
            raise ValueError("system and system_file both give the system message; keep one")
        if self.system is not None and not self.system.strip():
            raise ValueError("system is empty; give it text, or remove it")
        if self.metric in METRICS and self.reference is False:
            raise ValueError("metric needs references, and reference is false; keep one")
        if self.metric == "sql_execution" and self.database_directory is None:
            raise ValueError("sql_execution needs SQLite files; set databases to their directory")
        return self

    @model_validator(mode="after")
    def _check_score_sample(self) -> Self:
        if self.score_sample and self.score_sample < (self.sample or 0):
            raise InvalidKey(
                ("score_sample",), f"includes the timed records; raise it to {self.sample} or more"
            )
        return self

    def select_timed(self) -> Self:
        """The dataset of the timed records alone, so that `score_sample` changes no timing."""
        if not self.score_sample:
            return self
        sample = self.sample or min(self.score_sample, DEFAULT_TIMED_RECORDS)
        return self.model_copy(update={"sample": sample, "score_sample": None})

    @property
    def database_directory(self) -> Path | None:
        """Where the SQLite files are, if anywhere."""
        if self.databases is None and self.schemas is not None and self.schemas.is_dir():
            return self.schemas
        return self.databases

    @property
    def metric_file(self) -> Path | None:
        """The file of a user's own metric."""
        file, _, _ = (self.metric or "").rpartition(":")
        return Path(file) if file else None

    def dump_portable_settings(self) -> dict[str, Any]:
        """The settings that differ from their defaults, without any absolute path."""
        paths = {"path", "schemas", "databases", "system_file"}
        if Path(self.hub or "").is_absolute():
            paths.add("hub")
        settings = self.model_dump(exclude=paths, exclude_defaults=True)
        if self.metric and self.metric_file:
            settings["metric"] = self.metric.removeprefix(f"{self.metric_file.parent}/")
        return settings
