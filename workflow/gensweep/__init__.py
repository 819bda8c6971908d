"""Find the fastest way to generate text with your model, without hurting the output."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gensweep.analysis.frames import load_results
    from gensweep.core.errors import UserError
    from gensweep.engines.torch.standalone import wrap_static
    from gensweep.launch.api import run_sweep
    from gensweep.runtime.speculative import load_speculative

__all__ = ["UserError", "load_results", "load_speculative", "run_sweep", "wrap_static"]
_MODULES = {
    "UserError": "core.errors",
    "run_sweep": "launch.api",
    "load_results": "analysis.frames",
    "load_speculative": "runtime.speculative",
    "wrap_static": "engines.torch.standalone",
}


def __getattr__(name: str) -> Any:
    # On demand: engine processes import this package, and may have neither pandas nor pydantic.
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
