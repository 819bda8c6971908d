"""Writing a shipped directory beside its final path, running it, and renaming it into place."""

import shutil
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pydantic_core import to_json

from gensweep.analysis.document import Document
from gensweep.core.errors import EngineFailure, Unsupported, UserError
from gensweep.core.machine import lock_machine
from gensweep.runtime.builder import build_environment
from gensweep.ship import files, recording, serve_script
from gensweep.ship.measured_cell import MeasuredCell
from gensweep.ship.readme import render_readme
from gensweep.ship.requirements import resolve_requirement_files
from gensweep.ship.settings_builder import build_settings
from gensweep.ship.standalone import check
from gensweep.ship.standalone.generator import Generator, describe_processor_difference
from gensweep.ship.standalone.settings import CHECK_FILE, KERNEL_DIRECTORY, SETTINGS_FILE, Settings

Report = Callable[[str], None]


def check_output_directory(output: Path) -> None:
    """Raise unless `output` is absent or an empty directory."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        kind = "is not empty" if output.is_dir() else "is a file"
        raise UserError(f"{output} {kind}. Give -o a new or empty directory.")


def write_directory(
    document: Document, cell: MeasuredCell, output: Path, include_prompts: bool, report: Report
) -> None:
    """Write `output`. After any failure, it is as it was."""
    output = output.resolve()
    check_output_directory(output)
    directory = output.with_name(f".shipping-{uuid.uuid4().hex[:8]}")
    try:
        directory.mkdir(parents=True)
        _fill_directory(document, cell, directory, include_prompts, report)
        if output.exists():  # it may be someone's working directory, or have its own permissions
            check_output_directory(output)
            for path in directory.iterdir():
                shutil.move(path, output)
        else:
            directory.rename(output)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
        raise UserError(f"could not write {output}: {cause}.") from None
    except (EngineFailure, Unsupported) as error:
        raise UserError(f"the shipped copy does not run: {error}") from None
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _fill_directory(
    document: Document, cell: MeasuredCell, directory: Path, include_prompts: bool, report: Report
) -> None:
    if cell.build and not cell.runner.server:
        build_environment(cell.build, report)
    files.copy_tokenizer(cell, directory)
    model, *drafts = [
        files.copy_model(cell, artifact, directory, name)
        for artifact, name in zip(cell.runner.artifacts, ("model", "draft"), strict=False)
    ]
    files.copy_code(cell, directory)
    refresh = files.copy_refresh_inputs(cell, model, directory, include_prompts)
    settings = build_settings(cell, model, drafts[0] if drafts else None, refresh)
    requirements = resolve_requirement_files(cell, directory, refresh)
    script = serve_script.render_serve_script(directory, settings)
    with lock_machine(True, lambda: report("Waiting for another gensweep job on this machine.")):
        check_set = _record_check_set(cell, directory, settings, include_prompts, report)
    contents = {
        SETTINGS_FILE: to_json(settings, indent=2).decode() + "\n",
        CHECK_FILE: to_json(check_set).decode() + "\n",
        **{
            name: "\n".join([f"# Python {one.python_version}", *one.pins, ""])
            for name, one in requirements.items()
        },
        "README.md": render_readme(document, cell, settings, requirements, script, include_prompts),
    }
    for name, content in (contents | ({serve_script.FILE: script} if script else {})).items():
        (directory / name).write_text(content, encoding="utf-8")
    for path in [directory / KERNEL_DIRECTORY, *directory.rglob("__pycache__")]:
        shutil.rmtree(path, ignore_errors=True)


def _record_check_set(
    cell: MeasuredCell, directory: Path, settings: Settings, include_prompts: bool, report: Report
) -> check.CheckSet:
    """The copy runs on the measured device, program and environment."""
    setup = replace(settings.model.setup, device=cell.runner.target.setup.device)
    settings = replace(settings, model=replace(settings.model, setup=setup))
    if settings.server and cell.runner.server:
        settings = replace(settings, server=replace(settings.server, target=cell.runner.server))
    if difference := describe_processor_difference(settings):
        raise UserError(f"{difference}. Ship on the measured hardware; on a cluster, with srun.")
    with Generator(directory, settings, cell.runner.environment) as generator:
        recording.check_encoding(generator, cell)
        check_set = recording.select_timed_batches(generator, cell)
        comparison = recording.replay_timed_batches(generator, check_set)
        if comparison and not comparison.is_reproduced:
            raise UserError(
                f"the shipped copy does not reproduce the timed outputs: {comparison.describe()}. "
                "Its engine or hardware has changed. Run the sweep with --fresh, and then ship."
            )
        if comparison:
            report(f"Replayed timed prompts: {comparison.describe(' to those of the sweep')}.")
        if not include_prompts:
            check_set = recording.select_built_in_batches(generator)
        if not include_prompts or not comparison:
            check_set = recording.record_outputs(generator, check_set)
        if check_set.tokens_per_s:
            return check_set
        return replace(check_set, tokens_per_s=check.measure_tokens_per_s(generator, check_set))
