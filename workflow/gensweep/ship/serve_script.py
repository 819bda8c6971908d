"""serve.sh: the command with which the server was timed, on a fixed port."""

import re
import shlex
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

from gensweep.core.variables import build_engine_variables
from gensweep.data import tokenizer
from gensweep.servers import LAUNCHERS
from gensweep.servers.base import Launch
from gensweep.ship.standalone.settings import DECODER_DIRECTORY, TOKENIZER_DIRECTORY, Settings
from gensweep.specs.servers import LaunchedServer

FILE = "serve.sh"
HEADER = """\
#!/bin/sh
# Serves the model with the measured settings, at http://127.0.0.1:PORT/v1. Usage: serve.sh [PORT]
set -e
port="${1:-8080}"
cd "$(dirname "$0")"
"""
PORT, PORT_PLACEHOLDER = '"$port"', 987_654_321
QUOTED = re.compile("\"'\"|'[^']*'")  # as shlex.quote writes a quote, or a quoted text


def render_serve_script(directory: Path, settings: Settings) -> str | None:
    """None unless the cell's target is a server that gensweep launches."""
    server, model = settings.server, settings.model
    if not server or not isinstance(target := server.target, LaunchedServer):
        return None
    kind = LAUNCHERS[target.launcher]
    launcher = kind(
        Launch(
            setup=replace(model.setup, options=target.options),
            path=model.path,
            source=Path(TOKENIZER_DIRECTORY),
            tokenizer_file=Path(DECODER_DIRECTORY, tokenizer.FILE),
            context_tokens=server.context_tokens,
            api=target.api,
            served_model=target.served_model,
            program="python" if kind.packages else target.program,
            command=target.command,
            port=PORT_PLACEHOLDER,
        )
    )
    variables = build_engine_variables(model.setup.threads) | launcher.build_variables()
    if model.setup.precision == "fp32" and settings.gpu:
        variables["NVIDIA_TF32_OVERRIDE"] = "0"
    exports = [f"export {shlex.quote(f'{name}={value}')}" for name, value in variables.items()]
    with chdir(directory):  # the launcher's paths are relative, as the script's are
        commands = "\n".join([*exports, launcher.render_script()])
    # Within single quotes, the variable needs them closed and opened again.
    placeholder = str(PORT_PLACEHOLDER)
    commands = QUOTED.sub(lambda match: match[0].replace(placeholder, f"'{PORT}'"), commands)
    return HEADER + commands.replace(placeholder, PORT) + "\n"
