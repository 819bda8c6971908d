"""Any OpenAI-compatible server: the user's `command`, or an endpoint that is already running."""

import shlex
from typing import Any

from gensweep.core.errors import EngineFailure, suggest_choice
from gensweep.engines.base import Decoding
from gensweep.servers.base import Fetch
from gensweep.servers.messages import HttpError, Json, Request
from gensweep.servers.openai_api import OpenAiLauncher
from gensweep.servers.text_prompts import PROBE_TEXT, TextPrompts

PROBE = Request([5, 6, 7], PROBE_TEXT, [{"role": "user", "content": PROBE_TEXT}], Decoding(1))
# What `connect` tries, in order: the API, whether prompts are token ids, whether the server
# accepts fields beyond the OpenAI protocol, and the name of the length field.
DIALECTS = (
    ("completions", True, True, "max_tokens"),
    ("completions", False, True, "max_tokens"),
    ("completions", False, False, "max_tokens"),
    ("chat", False, True, "max_tokens"),
    ("chat", False, False, "max_tokens"),
    ("chat", False, False, "max_completion_tokens"),
)
MAX_PROBE_REQUESTS = len(DIALECTS)  # each for one token
REJECTIONS = (400, 404, 405, 422, 500, 501)  # HTTP statuses after which another dialect may work
MAX_LISTED_MODELS = 20


class GenericServer(OpenAiLauncher):
    default_precision = "unknown"
    health_path = "/models"
    accepts_extensions = True

    @classmethod
    def find_program(cls, python: str | None) -> tuple[str, str]:
        """The program is the first word of the user's command, and its version is unknown."""
        return "", ""

    def build_command(self) -> list[str]:
        launch = self.launch
        return [
            word.replace("{port}", str(launch.port)).replace("{model}", str(launch.path))
            for word in shlex.split(launch.command or "")
        ]

    def connect(self, fetch: Fetch) -> dict[str, Any]:
        model = self._select_model(fetch)
        self.model_name = model["id"]
        problem = ""
        for api, takes_ids, self.accepts_extensions, self.length_field in DIALECTS:
            if self.launch.api not in (None, api):
                continue
            self.api, self.text_prompts = api, None
            try:
                problem = self._probe_dialect(fetch, takes_ids)
            except HttpError as error:
                if error.status not in REJECTIONS:
                    raise
                problem = str(error)
            if not problem:
                prompts = "messages" if api == "chat" else "token ids" if takes_ids else "text"
                settings = {"served_model": self.model_name, "prompts": prompts}
                if context_tokens := model.get("max_model_len"):
                    settings["context_tokens"] = context_tokens
                return settings | {"accepts_extensions": self.accepts_extensions}
        raise EngineFailure(f"the server rejects requests for {self.model_name!r}: {problem}")

    def _select_model(self, fetch: Fetch) -> Json:
        name = self.launch.served_model
        try:
            models = {model["id"]: model for model in fetch("/models").get("data") or ()}
        except HttpError as error:
            if error.status not in (404, 405):
                raise
            models = {}
        if name is None and len(models) == 1:
            [name] = models
        listed = list(models)[:MAX_LISTED_MODELS]
        if name is None:
            raise EngineFailure(
                f"the server lists {len(models)} models, so set served_model. "
                f"{suggest_choice('', listed)}"
            )
        if models and name not in models:
            raise EngineFailure(f"the server has no model {name!r}. {suggest_choice(name, listed)}")
        return models.get(name) or {"id": name}

    def _probe_dialect(self, fetch: Fetch, takes_ids: bool) -> str:
        """Send one request. Return why this dialect would change the prompts, or else ""."""

        def count_prompt_tokens(text: str | None = None) -> int | None:
            path, body = self.build_call(PROBE)
            del body["stream_options"]
            body |= {"stream": False} | ({"prompt": text} if text else {})
            return (fetch(path, body).get("usage") or {}).get("prompt_tokens")

        if self.api == "chat":
            count_prompt_tokens()
        elif takes_ids:
            if count_prompt_tokens() not in (None, len(PROBE.tokens)):
                return "it does not take token ids as they are"
        else:
            self.text_prompts = TextPrompts(self.launch, count_prompt_tokens)
            if (added := self.text_prompts.added_tokens) > 1:
                return f"it adds {added} tokens to a prompt, as a template does. Set `api: chat`"
        return ""

    def build_extra_fields(self, request: Request) -> Json:
        """vLLM's and llama-server's names. A strict server gets only what `request` depends on,
        and then says that it lacks it."""
        decoding, fields = request.decoding, dict[str, Any]()
        if self.accepts_extensions:
            fields |= {"min_p": 0, "return_token_ids": True}
        if self.accepts_extensions or decoding.top_k:
            fields["top_k"] = decoding.top_k or -1
        if self.accepts_extensions or decoding.repetition_penalty != 1:
            penalty = decoding.repetition_penalty
            fields |= {"repetition_penalty": penalty, "repeat_penalty": penalty}
        if decoding.force_length:
            fields |= {"ignore_eos": True, "min_tokens": decoding.max_new_tokens}
        return fields
