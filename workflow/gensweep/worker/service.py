"""What a job can ask of the engine's process. Arguments and results are plain JSON data."""

import gc
import platform
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from gensweep.core import lifetime, memory
from gensweep.core.errors import Unsupported, UserError
from gensweep.core.tokenizer_files import TOKENIZER_FILES
from gensweep.core.tokens import Tokens
from gensweep.engines import get_unsupported_reason, load_engine_class
from gensweep.engines.base import Calibration, Decoding, Engine, ModelInfo, Setup
from gensweep.worker.clock import time_call

Data = dict[str, Any]


def _parse_setup(data: Data) -> Setup:
    model = ModelInfo(**{**data["model"], "eos_ids": tuple(data["model"]["eos_ids"])})
    calibration = Calibration(**data["calibration"]) if data.get("calibration") else None
    return Setup(**{**data, "model": model, "calibration": calibration})


def _check_supported(
    engine: type[Engine], setup: Setup, decoding: Decoding | None, rows: int
) -> None:
    # Planning has asked the built-in engines already, but it imports no plug-in.
    if reason := get_unsupported_reason(engine, setup, decoding, rows):
        raise Unsupported(reason)


def _open_engine(name: str, path: Path, setup: Setup) -> Engine:
    """A loaded engine."""
    kind = load_engine_class(name)
    _check_supported(kind, setup, None, 1)
    engine = kind()
    engine.load(path, setup)
    return engine


def _read_versions(packages: Iterable[str]) -> dict[str, str]:
    versions = {}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {**versions, "python": platform.python_version()}


@contextmanager
def _refuse_invalid_adapter() -> Iterator[None]:
    """It has changed no weight, so the process stays usable."""
    try:
        yield
    except UserError as error:
        raise Unsupported(str(error)) from None


class Service:
    """Holds the one loaded model."""

    engine: Engine
    generator: Engine  # `engine`, or the speculative loop around it
    setup: Setup
    source_model: Any = None
    peak_was_reset = False

    def export(self, engine: str, source: str, target: str | None, setup: Data) -> Data | None:
        """Export `source` to `target` or, with no target, inspect it."""
        kind, requested = load_engine_class(engine), _parse_setup(setup)
        _check_supported(kind, requested, None, 1)
        if target is None:
            exported = kind.inspect(Path(source), requested)
        else:
            exported = kind.export(Path(source), Path(target), requested)
        return asdict(exported) if exported else None

    def reexport(self, engine: str, source: str, target: str, previous: str, setup: Data) -> None:
        """As `Engine.reexport`."""
        paths = Path(source), Path(target), Path(previous)
        load_engine_class(engine).reexport(*paths, _parse_setup(setup))

    def merge_adapter(
        self, base: str, adapter: str, tokenizer: str, target: str, setup: Data
    ) -> None:
        """Write `base` with `adapter` merged, and the files of `tokenizer`, to `target`."""
        from gensweep.engines.adapters import load_merged_model, save_model

        info, directory = _parse_setup(setup).model, Path(tokenizer)
        with _refuse_invalid_adapter():
            model = load_merged_model(Path(base), Path(adapter), info)
        patterns = *TOKENIZER_FILES, *["*.py"] * info.trust_remote_code
        found = (file for pattern in patterns for file in directory.glob(pattern) if file.is_file())
        files = {str(file.relative_to(directory)): file for file in found}
        save_model(model, info, Path(base), files, Path(target))

    def swap_adapter(self, base: str, adapter: str) -> bool:
        """As `Torch.swap_adapter`."""
        with _refuse_invalid_adapter():
            return bool(self.engine.swap_adapter(Path(base), Path(adapter)))  # type: ignore[attr-defined]

    def write_placeholder_adapter(self, base: str, target: str, setup: Data) -> None:
        """As `write_placeholder_adapter`."""
        from gensweep.engines.adapters import write_placeholder_adapter

        write_placeholder_adapter(Path(base), _parse_setup(setup).model, Path(target))

    def render_snippet(self, path: str) -> str | None:
        """The lines that load the artifact at `path` without gensweep."""
        return self.engine.snippet(Path(path), self.setup)

    def load(
        self, target: Data, draft: Data | None, speculation: Data | None, packages: list[str]
    ) -> Data:
        """Load the model and any draft, and read the versions of their libraries and `packages`."""
        if hasattr(self, "engine"):  # a refresh; both models may not fit in memory
            del self.engine, self.generator
            gc.unfreeze()
            gc.collect()
        start = time.perf_counter()
        self.setup = _parse_setup(target["setup"])
        self.generator = self.engine = _open_engine(
            target["engine"], Path(target["path"]), self.setup
        )
        drafter = draft and _open_engine(
            draft["engine"], Path(draft["path"]), _parse_setup(draft["setup"])
        )
        if speculation and speculation["assisted"]:
            self.engine.assist(drafter, speculation["max_draft"])  # type: ignore[attr-defined]
        elif speculation:
            from gensweep.worker.speculation.loop import Speculator

            self.generator = Speculator(
                self.engine,
                drafter or None,
                self.setup.model,
                speculation["max_draft"],
                speculation["ngram"],
            )
        load_s = time.perf_counter() - start
        gc.collect()
        gc.freeze()  # so that no collection walks the libraries' objects during a timed call
        names = [*self.engine.packages, *(drafter.packages if drafter else ()), *packages]
        versions = _read_versions(names)
        return {"load_s": load_s, "settings": self.generator.settings(), "versions": versions}

    def generate(self, prompts: list[Tokens], decoding: Data) -> Data:
        """One timed call."""
        requested = Decoding(**decoding)
        if self.generator is self.engine:
            _check_supported(type(self.engine), self.setup, requested, len(prompts))
        lifetime.consume_continue_signal()
        compilation_count = self.generator.count_compilations()
        result = time_call(self.generator, prompts, requested, self.setup.model.eos_ids)
        return {
            **result,
            "was_stopped": lifetime.consume_continue_signal(),
            "speculation": getattr(self.generator, "speculation_counts", None),
            "compiled": self.generator.count_compilations() > compilation_count,
        }

    def begin_cell(self) -> float | None:
        """Start new memory peaks, and return what is resident."""
        self.generator.release_memory()
        resident_mb = memory.release_heap()
        self.peak_was_reset = memory.reset_peak()
        self.generator.peak_vram_mb()
        return resident_mb

    def read_peaks(self) -> list[float | None]:
        """Peak resident and device memory since `begin_cell`."""
        return [
            memory.read_peak_mb() if self.peak_was_reset else None,
            self.generator.peak_vram_mb(),
        ]

    def attach_adapter(self, path: str) -> None:
        """Make the loaded torch model the source model with this adapter."""
        self.source_model = self._create_source_model(Path(path))

    def judge(
        self, prompt: Tokens, output: Tokens, decoding: Data, distribution_count: int
    ) -> Data:
        """The loaded torch model's view of `output`."""
        self.source_model = self.source_model or self._create_source_model(None)
        return dict(
            self.source_model.judge(prompt, output, Decoding(**decoding), distribution_count)
        )

    def _create_source_model(self, adapter: Path | None) -> Any:
        from gensweep.worker.source_pass import SourceModel

        return SourceModel(self.engine.model, self.setup.model, adapter)  # type: ignore[attr-defined]

    def compute_kl_sum(self, **arguments: Any) -> float | None:
        """As `compute_kl_sum`; None if the engine gives no logits."""
        from gensweep.worker.divergence import compute_kl_sum

        return (
            compute_kl_sum(self.engine, **arguments) if "logits" in self.engine.features else None
        )
