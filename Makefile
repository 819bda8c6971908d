PYTHON ?= python3
BIN := .venv/bin
UV := .uv/bin/uv
PYTHON_VERSION := $(shell cat .python-version)
export UV_SYSTEM_CERTS ?= 1

.PHONY: run install test quick-test lint bench lock generated

run: install
	$(BIN)/snakemake --cores 4

install: .venv/installed

# From /, so that pyenv does not demand the interpreter that .python-version names.
$(UV):
	cd / && $(if $(findstring /,$(PYTHON)),$(abspath $(PYTHON)),$(PYTHON)) -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet $$(grep '^uv==' envs/main.lock)

.venv/installed: envs/main.lock pyproject.toml .python-version | $(UV)
	@$(UV) venv --quiet --clear --python $(PYTHON_VERSION) .venv || { \
		echo "error: uv can neither find nor download Python $(PYTHON_VERSION), which ONNX Runtime and OpenVINO need."; \
		echo "Install python$(PYTHON_VERSION) with your package manager, and run make again."; exit 1; }
	PATH="$(CURDIR)/.uv/bin:$$PATH" PYTHONPATH=workflow $(BIN)/python -m gensweep.runtime.installer envs/main.lock
	$(UV) pip install --quiet --python $(BIN)/python --no-deps --editable .
	$(BIN)/python -m compileall -q workflow
	touch $@

test: install
	$(BIN)/gensweep install openvino llamacpp
	$(BIN)/pytest -n 2 --dist loadfile

quick-test: install
	$(BIN)/pytest -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/snakefmt --check Snakefile workflow/rules
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: install
	$(BIN)/python -m benchmarks $(ONLY)

generated: install
	$(BIN)/python -m tools.reference

# uv keeps the pins in its output file where it can. So each engine's lock starts as a copy of
# main.lock, and differs from it only where the engine has an upper bound. UPGRADE=1 moves to the
# latest releases.
COMPILE := $(UV) pip compile --quiet --universal --python-version $(PYTHON_VERSION) --no-annotate \
	--custom-compile-command "make lock"
lock: | $(UV)
	$(COMPILE) $(if $(UPGRADE),--upgrade) --all-extras pyproject.toml -o envs/main.lock
	for name in $(basename $(sort $(wildcard envs/*.in))); do \
		cp envs/main.lock $$name.lock && $(COMPILE) $$name.in -o $$name.lock || exit; done
	# The exporter must write graphs with the OpenVINO release that will run them.
	grep '^openvino==' envs/openvino.lock | $(COMPILE) -c - envs/openvino-export.in -o envs/openvino-export.lock
	sed -i.old "s/^# lock: .*/# lock: $$(cksum < envs/main.lock)/" envs/gensweep.yaml
	rm envs/gensweep.yaml.old
