"""The `models:` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from gensweep.config.fields import Section, Source

BOOLEANS = {"true": True, "false": False}
# Parameters of apply_chat_template, and the variables that it fills.
RESERVED_TEMPLATE_KWARGS = {
    *("conversation", "messages", "tools", "chat_template", "add_generation_prompt", "tokenize"),
    *("continue_final_message", "padding", "truncation", "max_length"),
}


class Model(Section):
    """A model in the transformers format."""

    source: Source = Field(description="A Hub id or a directory.")
    revision: str = Field("main", description="A Hub branch, tag or commit; pinned on first use.")
    adapter: Source | None = Field(
        None, description="A peft adapter to merge: Hub id or directory."
    )
    merged: bool = Field(
        False, description="The weights already include the adapter whose files lie beside them."
    )
    weights: Literal["pretrained", "random"] = Field(
        "pretrained", description="`random` builds the model from its config.json alone."
    )
    overrides: dict[str, Any] = Field({}, description="Changes to config.json, if `random`.")
    trust_remote_code: bool = Field(False, description="Run the Python code that it ships.")
    allow_pickle: bool = Field(False, description="Load .bin weights where it has no safetensors.")
    chat_template_kwargs: dict[str, Any] = Field(
        {}, description="Variables for the chat template, such as `enable_thinking`."
    )

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_template_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if reserved := sorted(variables.keys() & RESERVED_TEMPLATE_KWARGS):
            raise ValueError(
                f"{reserved[0]} is set by gensweep, not a template variable; remove it"
            )
        # To a template, the string "false" is true.
        return {name: BOOLEANS.get(str(value).lower(), value) for name, value in variables.items()}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.overrides and self.weights != "random":
            raise ValueError("overrides would not fit trained weights; add `weights: random`")
        if self.adapter and self.weights == "random":
            raise ValueError("an adapter needs trained weights; remove it or `weights: random`")
        if self.merged and self.adapter == self.source:
            raise ValueError("`merged: true` says the weights include this adapter; remove one")
        return self


def _expand_source(value: Any) -> Any:
    return {"source": value} if isinstance(value, str) else value


ModelOrSource = Annotated[
    Model, BeforeValidator(_expand_source, json_schema_input_type=str | Model)
]
