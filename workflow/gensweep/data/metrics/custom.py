"""A user's own metric: `my_metric.py:score`."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from gensweep.core.errors import UserError, suggest_choice
from gensweep.data.record import Record
from gensweep.store.code_digest import find_imported_files

_ARGUMENTS = ("output", "reference", "prompt")


@dataclass(frozen=True)
class CustomMetric:
    file: Path
    name: str
    function: Callable[..., Any]
    parameters: dict[str, inspect.Parameter]  # by the argument that each receives

    def compute_score(self, record: Record, reference: str | None, output: str) -> float | None:
        values = {
            "output": output,
            "reference": reference,
            "prompt": record.messages[-1]["content"],
        }
        signature = inspect.Signature(list(self.parameters.values()))
        bound = signature.bind_partial()
        bound.arguments.update({one.name: values[key] for key, one in self.parameters.items()})
        where = f"{self.name}() on record {record.id + 1}"
        with _report_errors(self.file, where):
            score = self.function(*bound.args, **bound.kwargs)
        if score is None:
            return None
        if hasattr(score, "item") and getattr(score, "ndim", None) == 0:  # NumPy's and PyTorch's
            score = score.item()
        if not isinstance(score, int | float) or not 0 <= score <= 1:
            raise UserError(
                f"{self.file}: {where} returned {score!r:.80}. "
                "Return a number from 0 to 1, or None for no score."
            )
        return float(score)


@contextmanager
def _report_errors(file: Path, action: str) -> Iterator[None]:
    """Runs the user's code with its directory importable, and its prints on stderr."""
    sys.path.insert(0, str(file.parent))
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(file)]
        raise UserError(
            f"{file}{''.join(lines[-1:])}: {action} raised {type(error).__name__}: {error}"
        ) from error
    finally:
        sys.path.remove(str(file.parent))


def _assign_parameters(function: Callable[..., Any], where: str) -> dict[str, inspect.Parameter]:
    """Parameters get the arguments of their names, and required ones the others in order."""
    declared = inspect.signature(function).parameters
    unassigned = [name for name in _ARGUMENTS[:2] if name not in declared]
    parameters = {}
    for one in declared.values():
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            continue
        if one.name in _ARGUMENTS:
            parameters[one.name] = one
        elif one.default is one.empty:
            parameters[unassigned.pop(0) if unassigned else "unknown"] = one
    if "output" not in parameters or "unknown" in parameters:
        raise UserError(
            f"{where} has the parameters ({', '.join(declared)}). It needs `output`, and may "
            "also take `reference` and `prompt`."
        )
    # Keywords keep a call right when an optional parameter lies between the assigned ones.
    return {
        key: one if one.kind is one.POSITIONAL_ONLY else one.replace(kind=one.KEYWORD_ONLY)
        for key, one in parameters.items()
    }


def load_custom_metric(metric: str) -> CustomMetric:
    """The function that `/path/file.py:name` names."""
    path, _, name = metric.rpartition(":")
    file = Path(path)
    spec = spec_from_file_location(f"gensweep_metric_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    with _report_errors(file, "importing it"):
        # Compiled here, because a cached .pyc can miss an edit within the same second.
        exec(compile(file.read_bytes(), path, "exec"), vars(module))
    function = getattr(module, name, None)
    if not callable(function):
        names = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise UserError(f"{file} has no function {name!r}. {suggest_choice(name, names)}")
    return CustomMetric(file, name, function, _assign_parameters(function, f"{file}: {name}()"))


def list_metric_files(file: Path) -> list[Path]:
    """The metric's file, and the modules beside it that it imports."""
    return sorted(find_imported_files([file], file.parent))
