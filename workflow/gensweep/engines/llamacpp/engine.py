"""llama.cpp, through the C interface that llama-cpp-python exposes."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from gensweep.core.errors import UserError
from gensweep.core.tokens import Tokens
from gensweep.engines.base import Decoding, Exported, Mark, Session, Setup
from gensweep.engines.converted import ConvertedEngine

if TYPE_CHECKING:
    from gensweep.engines.llamacpp.decode import LlamaCppSession
    from gensweep.engines.llamacpp.runtime import Context

FILE_TYPES = {
    "fp32": "F32",
    "bf16": "BF16",
    "fp16": "F16",
    "int8": "Q8_0",
    "int4": "4-bit",
    "f16": "F16",
    "q8_0": "Q8_0",
    "q4_0": "Q4_0",
    "q4_k_m": "Q4_K_M",
    "q5_k_m": "Q5_K_M",
    "q6_k": "Q6_K",
}
MEANINGS = {
    "F32": "F32 weights and KV cache",
    "BF16": "BF16 weights, F16 KV cache",
    "F16": "F16 weights and KV cache",
    "Q8_0": "Q8_0: 8-bit weights in blocks of 32, F16 KV cache",
    "4-bit": "Q4_K_M where the hidden size is a multiple of 256, and otherwise Q4_0",
    "Q4_0": "Q4_0: 4-bit weights in blocks of 32, a wider output layer, F16 KV cache",
    "Q4_K_M": "Q4_K_M: 4 and 6-bit weights in blocks of 256, or 5 and 8-bit where those do not fit",
    "Q5_K_M": "Q5_K_M: 5 and 6-bit weights in blocks of 256, or 5 and 8-bit where those do not fit",
    "Q6_K": "Q6_K: 6-bit weights in blocks of 256, or Q8_0 where those do not fit",
}
MAX_SEQUENCES = 256  # LLAMA_MAX_SEQ
T5_TYPES = ("t5", "mt5")
GGML_F32, GGML_F16 = 0, 1
FLASH_ATTENTION = {"auto": -1, False: 0, True: 1}
DEFAULT_UBATCH = 512

SNIPPET = """\
from llama_cpp import Llama

llm = Llama(
    {file!r},
    n_ctx=len(ids) + 32, n_threads={threads}, n_threads_batch={threads}, n_ubatch={ubatch},
    type_k={kv_type}, type_v={kv_type}, flash_attn={flash},
    n_gpu_layers={gpu_layers}, verbose=False,
)
new_ids = []
for token in llm.generate(ids, temp=0, repeat_penalty=1):
    new_ids.append(token)
    if token in {eos_ids} or len(new_ids) == 32:
        break
"""


class LlamaCpp(ConvertedEngine):
    title = "llama.cpp"
    precisions: ClassVar = {name: MEANINGS[file_type] for name, file_type in FILE_TYPES.items()}
    features = frozenset(
        {"batch", "sampling", "repetition_penalty", "encoder_decoder"}
        | {"token_times", "logits", "logprobs", "session"}
    )
    run_options: ClassVar = {
        "flash_attention": "true, false or auto; the default is auto, and false at fp32",
        "ubatch": f"the most tokens in one pass over the weights; the default is {DEFAULT_UBATCH}",
    }
    packages = ("llama-cpp-python",)

    @classmethod
    def refuses(cls, setup: Setup, decoding: Decoding | None, batch_size: int) -> str | None:
        flash, ubatch = setup.options.get("flash_attention"), setup.options.get("ubatch", 1)
        if flash not in (None, *FLASH_ATTENTION):
            return f"flash_attention must be true, false or auto, not {flash!r}"
        if flash and setup.precision == "fp32":
            return "llama.cpp's flash attention rounds to 16 bits, so it is not fp32"
        if type(ubatch) is not int or ubatch < 1:
            return f"ubatch must be a positive integer, not {ubatch!r}"
        if setup.model.encoder_decoder and setup.model.model_type not in T5_TYPES:
            return "llama.cpp's only encoder-decoder architecture is T5"
        if setup.model.first_token_id is not None:
            return "llama.cpp cannot apply the model's forced_bos_token_id"
        if setup.model.encoder_decoder and batch_size > 1:
            return "llama.cpp runs an encoder-decoder model one prompt at a time"
        if batch_size > MAX_SEQUENCES:
            return f"llama.cpp runs at most {MAX_SEQUENCES} sequences at once"
        return None

    @classmethod
    def convert(cls, source: Path, target: Path, setup: Setup) -> Exported:
        from gensweep.engines.llamacpp.exporter import UNQUANTIZED, write_gguf
        from gensweep.engines.llamacpp.gguf import describe_artifact

        file, file_type = target / "model.gguf", FILE_TYPES[setup.precision]
        write_gguf(source, file, file_type, setup)
        return describe_artifact(file, promised_share=0.0 if file_type in UNQUANTIZED else 1.0)

    @classmethod
    def inspect(cls, path: Path, setup: Setup) -> Exported:
        from gensweep.engines.llamacpp.gguf import describe_artifact

        return describe_artifact(_find_gguf_file(path))

    @classmethod
    def snippet(cls, path: Path, setup: Setup) -> str | None:
        if setup.model.encoder_decoder:  # llama-cpp-python's Llama class never runs an encoder
            return None
        settings = _get_context_settings(setup)
        return SNIPPET.format(
            file=str(_find_gguf_file(path)),
            threads=setup.threads,
            ubatch=settings["n_ubatch"],
            kv_type=settings["type_k"],
            flash=bool(settings["flash_attn_type"]),
            gpu_layers=0 if setup.device == "cpu" else -1,
            eos_ids=list(setup.model.eos_ids),
        )

    def load(self, path: Path, setup: Setup) -> None:
        from gensweep.engines.llamacpp.runtime import Context, Model

        super().load(path, setup)
        self._setup = setup
        self._model = Model(_find_gguf_file(path), setup)
        self._context = Context(self._model, _get_context_settings(setup), sequences=1, length=1)
        self._session: LlamaCppSession | None = None
        self._max_new_tokens = 0

    def _get_empty_context(
        self, sequences: int, prompt_tokens: int, max_new_tokens: int
    ) -> Context:
        """The KV cache has a fixed size, so a call that needs a larger one replaces it.

        Within a workload, told by its `max_new_tokens`, it only grows: the warm-up settles it.
        """
        from gensweep.engines.llamacpp.runtime import Context

        self.check_length(prompt_tokens, max_new_tokens)
        if self._session:
            del self._session.context  # using it again must fail, not read another's cache
            self._session = None
        length = prompt_tokens + max_new_tokens
        if sequences > self._context.sequences or length > self._context.length:
            if max_new_tokens == self._max_new_tokens:
                sequences = max(sequences, self._context.sequences)
                length = max(length, self._context.length)
            settings = _get_context_settings(self._setup)
            self._context = Context(self._model, settings, 1, 1)  # never two large caches at once
            self._context = Context(self._model, settings, sequences, length)
        self._max_new_tokens = max_new_tokens
        self._context.clear()
        return self._context

    def generate(self, prompts: list[Tokens], decoding: Decoding, mark: Mark) -> list[Tokens]:
        from gensweep.engines.llamacpp.decode import generate

        context = self._get_empty_context(
            len(prompts), max(map(len, prompts)), decoding.max_new_tokens
        )
        eos_ids = list(self._setup.model.eos_ids)
        outputs, self._logprobs = generate(context, prompts, decoding, eos_ids, mark)
        return outputs

    def read_logprobs(self) -> list[list[float]]:
        return self._logprobs

    def session(self, prompt: Tokens, max_new_tokens: int) -> Session:
        from gensweep.engines.llamacpp.decode import LlamaCppSession

        context = self._get_empty_context(1, len(prompt), max_new_tokens)
        self._session = LlamaCppSession(context, prompt, self._setup.role == "target")
        return self._session

    def settings(self) -> dict[str, Any]:
        import llama_cpp

        pointer, params = self._context.pointer, self._context.params
        flash = {value: name for name, value in FLASH_ATTENTION.items()}
        return {
            "threads": llama_cpp.llama_n_threads(pointer),
            "prefill_threads": llama_cpp.llama_n_threads_batch(pointer),
            "kv_cache": "f32" if params.type_k == GGML_F32 else "f16",
            "flash_attention": flash[params.flash_attn_type],
            "ubatch": params.n_ubatch,
            "build": llama_cpp.llama_print_system_info().decode().strip(" |"),
        }

    def synchronize(self) -> None:
        import llama_cpp

        llama_cpp.llama_synchronize(self._context.pointer)


def _get_context_settings(setup: Setup) -> dict[str, Any]:
    exact = setup.precision == "fp32"
    flash = setup.options.get("flash_attention", False if exact else "auto")
    return {
        "n_threads": setup.threads,
        "n_threads_batch": setup.threads,
        "n_ubatch": setup.options.get("ubatch", DEFAULT_UBATCH),
        "type_k": GGML_F32 if exact else GGML_F16,
        "type_v": GGML_F32 if exact else GGML_F16,
        "flash_attn_type": FLASH_ATTENTION[flash],
    }


def _find_gguf_file(path: Path) -> Path:
    """The file itself, or a directory's one model. llama.cpp finds later shards from the first."""
    if not path.is_dir():
        return path
    files = sorted(path.glob("*.gguf"))
    later_shards = {*path.glob("*-of-?????.gguf")} - {*path.glob("*-00001-of-?????.gguf")}
    models = [file for file in files if file not in later_shards]
    if len(models) != 1:
        found = ", ".join(file.name for file in models) or "no .gguf file"
        raise UserError(f"{path} holds {found}. Name one .gguf file with `artifact:`.")
    return models[0]


ENGINE = LlamaCpp
