#!/usr/bin/env bash
# Installs what `make install` does. The rules set GENSWEEP_REQUIREMENTS to envs/main.lock, and
# GENSWEEP_IMPORT_PATH to a directory from which gensweep can be imported.
set -euo pipefail

# Without this, pip would count what the user has in ~/.local as installed.
export PYTHONNOUSERSITE=1
"$CONDA_PREFIX/bin/python" -m pip install --quiet "$(grep '^uv==' "$GENSWEEP_REQUIREMENTS")"
PYTHONPATH="$GENSWEEP_IMPORT_PATH" \
    "$CONDA_PREFIX/bin/python" -m gensweep.runtime.installer "$GENSWEEP_REQUIREMENTS"
