"""From a configured model to the directory that engines export from, and the jobs that make it."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from gensweep.config.model import Model
from gensweep.core.errors import UserError
from gensweep.core.model_files import ADAPTER_CONFIG, build_generation_config, get_text_config
from gensweep.engines.base import ModelInfo
from gensweep.engines.model_info import parse_model_info
from gensweep.plan.adapters import AdapterEffects, inspect_adapter
from gensweep.plan.checkpoint_jobs import Checkpoint, CheckpointPlanner
from gensweep.plan.checkpoints import check_adapter_files
from gensweep.plan.graph import PlannedJob, ResourceRequest
from gensweep.runtime.interpreter import get_installed_version
from gensweep.specs.inputs import MergeSpec, RandomWeightsSpec
from gensweep.store.cache import compute_digest, get_entry_path
from gensweep.store.code_digest import digest_modules
from gensweep.store.memo import memoize_on_disk
from gensweep.store.model_config import complete_config


@dataclass(frozen=True)
class Source:
    """A transformers directory that exists once `job` has run."""

    name: str  # readable, and the same whatever the config calls the model
    key: str
    directory: Path
    job: PlannedJob | None
    info: ModelInfo
    parameters: int
    dtype: str
    about: dict[str, Any]
    random_weights: bool = False
    without_adapter: Path | None = None
    adapter: Path | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def fp32_mb(self) -> int:
        """The size of its weights at fp32."""
        return self.parameters * 4 // 10**6

    def estimate_size_mb(self, precision: str) -> int:
        """The most that its weights take while they are loaded for `precision`."""
        return self.fp32_mb if precision == "fp32" else self.fp32_mb // 2


def estimate_parameter_count(config: dict[str, Any]) -> int:
    """A rough count from the config alone, good enough to ask for memory."""
    text = get_text_config(config)

    def get_size(*names: str) -> int:
        return next((text[name] for name in names if isinstance(text.get(name), int)), 0)

    width = get_size("hidden_size", "n_embd", "d_model")
    layer_count = get_size("num_hidden_layers", "n_layer", "num_layers", "encoder_layers") * (
        3 if config.get("is_encoder_decoder") else 1
    )
    expert_count = get_size("num_local_experts", "num_experts", "n_routed_experts")
    expert_width = get_size("moe_intermediate_size", "intermediate_size")
    # A dense MLP has about 8 × width² weights; a gated one, 3 × width × its intermediate size.
    mlp_size = 3 * width * expert_width * max(expert_count, 1) or 8 * width**2
    table_count = 2 if text.get("tie_word_embeddings") is False else 1
    return layer_count * (4 * width**2 + mlp_size) + table_count * get_size("vocab_size") * width


def _add_end_tokens(info: ModelInfo, token_ids: list[int]) -> ModelInfo:
    valid_ids = (token_id for token_id in token_ids if token_id < info.vocab_size)
    return replace(info, eos_ids=tuple(dict.fromkeys((*info.eos_ids, *valid_ids))))


def _select_dtype(config: dict[str, Any], stored_dtype: str | None) -> str:
    """The narrowest type in which the weights lose nothing, unless the config asks for fp32."""
    text = get_text_config(config)
    declared = text.get("dtype") or text.get("torch_dtype") or "float32"
    return declared if declared == "float32" else stored_dtype or declared


class ModelResolver(CheckpointPlanner):
    """Resolves models, asking the Hub about each once."""

    def resolve(self, model: Model, needs_weights: bool = True) -> Source:
        """The model with its adapter merged, or its random weights drawn.

        Without `needs_weights`, as for a model that only endpoints serve, none are downloaded.
        """
        repository = self.open_repository(model.source, model.revision)
        check_adapter_files(repository, model)
        pin = repository.pin
        config = pin.config
        if model.overrides:
            config = complete_config(config | model.overrides, self.cache_dir)
        try:
            declared = parse_model_info(config, pin.generation | model.overrides)
        except UserError as error:
            raise UserError(f"{model.source}: {error}") from None
        declared = replace(
            declared, trust_remote_code=model.trust_remote_code, allow_pickle=model.allow_pickle
        )
        files = (
            model
            if needs_weights or model.adapter
            else model.model_copy(update={"weights": "random"})
        )
        checkpoint = self.plan_download(repository, files, is_adapter=False)
        contents, is_random = checkpoint.contents, model.weights == "random"
        info = declared if is_random else _add_end_tokens(declared, contents.end_token_ids)
        documents = {}
        if info != declared:  # for engines and servers that read the directory's own end tokens
            generation = build_generation_config(config, pin.generation, info.eos_ids)
            documents["generation_config.json"] = generation
        name = Path(model.source).name if pin.commit else info.model_type
        checkpoint = self.plan_normalization(checkpoint, model, name, documents)
        hub_count = None if model.overrides else pin.parameters
        source = Source(
            name=name,
            key=checkpoint.key,
            directory=checkpoint.directory,
            job=checkpoint.job,
            info=info,
            parameters=contents.parameter_count or hub_count or estimate_parameter_count(config),
            dtype=_select_dtype(config, contents.dtype),
            about={
                "source": model.source,
                "revision": pin.commit,
                "model_type": info.model_type,
                "weights_digest": checkpoint.digest,
            },
            chat_template_kwargs=model.chat_template_kwargs,
        )
        if model.adapter:
            return self._plan_merge(source, checkpoint, model, model.adapter)
        return self._plan_random_weights(source, model) if is_random else source

    def _plan_random_weights(self, source: Source, model: Model) -> Source:
        entry = self._get_preparation_entry(source, model.overrides)
        spec = RandomWeightsSpec(entry, source.directory, source.info, model.overrides)
        about = source.about | {"weights": model.weights}
        return replace(self._add_preparation(source, spec), about=about, random_weights=True)

    def _plan_merge(self, source: Source, base: Checkpoint, model: Model, name: str) -> Source:
        is_same_repository = name == model.source
        repository = base.repository if is_same_repository else self.open_repository(name)
        if ADAPTER_CONFIG not in repository.pin.files:
            raise UserError(f"{name} has no {ADAPTER_CONFIG}. Name a peft adapter.")
        adapter = self.plan_download(repository, model, is_adapter=True)
        key = compute_digest(base.key, adapter.key, digest_modules("plan.adapters"))
        inspect = partial(inspect_adapter, base.repository, repository)
        effects = memoize_on_disk(self.cache_dir, key, AdapterEffects, inspect)
        adapter = self.plan_normalization(adapter, model, "adapter", {}, is_adapter=True)

        vocab_size = adapter.contents.embedding_row_count or max(
            source.info.vocab_size, effects.min_vocab_size
        )
        info = _add_end_tokens(replace(source.info, vocab_size=vocab_size), effects.end_token_ids)
        code_files = base.get_paths("*.py") | adapter.get_paths("*.py")
        tokenizer_files = code_files if model.trust_remote_code else {}
        for file, is_own in effects.tokenizer_files.items():
            tokenizer_files[file] = (adapter if is_own else base).directory / file
        entry = self._get_preparation_entry(source, adapter.key, info, effects)
        spec = MergeSpec(entry, source.directory, adapter.directory, info, tokenizer_files)
        about = {
            "adapter": name,
            "adapter_revision": repository.pin.commit,
            "adapter_digest": adapter.digest,
        }
        is_resized = vocab_size != source.info.vocab_size
        return replace(
            self._add_preparation(source, spec, adapter.job),
            info=info,
            about=source.about | about,
            without_adapter=entry / "base" if is_resized else source.directory,
            adapter=adapter.directory,
        )

    def _get_preparation_entry(self, source: Source, *settings: object) -> Path:
        libraries = [get_installed_version(name) for name in ("torch", "transformers", "peft")]
        parts = source.key, settings, libraries, digest_modules("stages.prepare_model")
        return get_entry_path(self.cache_dir, "prepare_model", source.name, *parts)

    def _add_preparation(
        self, source: Source, spec: MergeSpec | RandomWeightsSpec, other: PlannedJob | None = None
    ) -> Source:
        entry, needs = spec.entry, ResourceRequest(2000 + 2 * source.fp32_mb, 30)
        inputs = [source.job, other]
        job = self.graph.add("prepare_model", source.name, spec, inputs, [entry], needs)
        return replace(source, key=entry.name, directory=entry / "model", job=job)
