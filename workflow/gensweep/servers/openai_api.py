"""The OpenAI protocol's completions and chat completions."""

from gensweep.core.errors import Unsupported
from gensweep.servers.base import Launcher
from gensweep.servers.messages import Call, Chunk, Json, Request
from gensweep.servers.text_prompts import TextPrompts

PATHS = {"completions": "/completions", "chat": "/chat/completions"}


class OpenAiLauncher(Launcher):
    """A server that is called through the OpenAI protocol. `connect` sets these attributes."""

    apis = tuple(PATHS)
    base_path = "/v1"
    model_name = ""
    text_prompts: TextPrompts | None = None  # None if completions take token ids
    length_field = "max_tokens"

    def build_extra_fields(self, request: Request) -> Json:
        """The fields beyond the OpenAI protocol's own."""
        raise NotImplementedError

    def build_call(self, request: Request) -> Call:
        decoding = request.decoding
        api, prompt_fields = self._build_prompt_fields(request)
        body = {
            "model": self.model_name,
            **prompt_fields,
            "stream": True,
            "stream_options": {"include_usage": True},
            self.length_field: decoding.max_new_tokens,
            "temperature": decoding.temperature,
            "top_p": decoding.top_p,
            "frequency_penalty": 0,
            "presence_penalty": 0,
            "seed": decoding.seed,
        }
        if request.stop:
            body["stop"] = list(request.stop)
        if request.json_schema is not None:
            schema = {"name": "reply", "schema": request.json_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return Call(PATHS[api], body | self.build_extra_fields(request))

    def _build_prompt_fields(self, request: Request) -> tuple[str, Json]:
        if self.api == "completions":
            if not self.text_prompts:
                return "completions", {"prompt": request.tokens}
            if self.text_prompts.can_render(request) or request.messages is None:
                return "completions", {"prompt": self.text_prompts.render(request)}
        if request.messages is None:
            raise Unsupported(
                "the server is called through its chat API, which would apply a chat template "
                "to prompts that have none. Use a dataset with a chat template"
            )
        optional = {"tools": request.tools, "chat_template_kwargs": request.chat_template_kwargs}
        return "chat", {"messages": request.messages} | {k: v for k, v in optional.items() if v}

    def parse_event(self, event: Json) -> Chunk:
        choice = (event.get("choices") or [{}])[0]
        text = choice.get("text") or ""
        if delta := choice.get("delta"):
            text = delta.get("reasoning") or delta.get("reasoning_content") or ""
            text += delta.get("content") or ""
            for tool_call in delta.get("tool_calls") or ():
                function = tool_call.get("function") or {}
                text += (function.get("name") or "") + (function.get("arguments") or "")
        usage = event.get("usage") or {}
        return Chunk(
            text,
            choice.get("token_ids"),
            choice.get("finish_reason"),
            usage.get("prompt_tokens"),
            usage.get("completion_tokens"),
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
        )
