"""The base of engines that reimplement a model, and so can compute something else."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar

from gensweep.core.errors import Unsupported
from gensweep.engines.base import Engine, Exported, Setup

LENGTH_LIMIT_FILE = "length_limit.json"


@dataclass(frozen=True)
class LengthLimit:
    """The longest sequence, prompt included, on which an artifact computes what its source does."""

    tokens: int
    setting: str  # the key in the model's config that takes effect beyond it

    def write(self, artifact: Path) -> None:
        """Store the limit in the artifact's directory."""
        (artifact / LENGTH_LIMIT_FILE).write_text(json.dumps(asdict(self)))


def read_length_limit(artifact: Path) -> LengthLimit | None:
    """The limit that the export found, if it found one."""
    file = artifact / LENGTH_LIMIT_FILE
    return LengthLimit(**json.loads(file.read_bytes())) if file.is_file() else None


class ConvertedEngine(Engine):
    """An engine whose every export is compared with transformers before it is accepted."""

    title: ClassVar[str]  # the library's name in messages
    length_limit: LengthLimit | None = None

    @classmethod
    def convert(cls, source: Path, target: Path, setup: Setup) -> Exported:
        """Run the library's exporter, with no check of the result."""
        raise NotImplementedError

    @classmethod
    def export(cls, source: Path, target: Path, setup: Setup) -> Exported:
        from gensweep.engines.verification import export_and_compare

        return export_and_compare(cls, source, target, setup)

    @classmethod
    def convert_again(cls, source: Path, target: Path, previous: Path, setup: Setup) -> None:
        """`convert`, with any calibration that the artifact `previous` stores."""
        cls.convert(source, target, setup)

    @classmethod
    def reexport(cls, source: Path, target: Path, previous: Path, setup: Setup) -> None:
        cls.convert_again(source, target, previous, setup)
        if limit := read_length_limit(previous):
            limit.write(target)

    def load(self, path: Path, setup: Setup) -> None:
        """Subclasses call this first. A draft has no limit, since its target checks each token."""
        self.length_limit = None if setup.role == "draft" else read_length_limit(path)

    def check_length(self, prompt_tokens: int, max_new_tokens: int) -> None:
        """Raise `Unsupported` if a sequence may grow past the artifact's limit."""
        limit = self.length_limit
        if limit and prompt_tokens + max_new_tokens > limit.tokens:
            raise Unsupported(
                f"{self.title} differs from transformers past this model's {limit.setting} of "
                f"{limit.tokens:,} tokens, and a sequence has up to {prompt_tokens:,} + "
                f"{max_new_tokens:,}"
            )
