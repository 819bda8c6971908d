# How this run was started, and the planning of its sweep.

import contextlib
import io
import os
import signal
import sys
from pathlib import Path

from snakemake.cli import parse_args
from snakemake.logging import logger

from gensweep.launch.command import list_config_files
from gensweep.core.errors import UserError
from gensweep.core.formatting import escape_controls
from gensweep.launch import cluster, conda_env, recovery
from gensweep.launch.relay import Relay
from gensweep.plan.options import EVERY_RULE, RunOptions

# Snakemake applies most of its options only after it has read this file, so read them here.
with contextlib.redirect_stderr(io.StringIO()):
    ARGS = parse_args(sys.argv[1:])[1]

ROOT = Path(workflow.basedir)
ON_NODE = not workflow.is_main_process
ON_CLUSTER = ON_NODE or ARGS.executor not in (None, "local", "dryrun", "touch")
USES_CONDA = any(way.name == "CONDA" for way in workflow.deployment_settings.deployment_method)
READ_ONLY_OPTIONS = (
    "conda_create_envs_only",
    "d3dag",
    "dag",
    "detailed_summary",
    "dryrun",
    "filegraph",
    "lint",
    "list_rules",
    "list_target_rules",
    "report",
    "rulegraph",
    "summary",
    "unlock",
)
IS_READ_ONLY = ARGS.executor == "dryrun" or any(getattr(ARGS, name) for name in READ_ONLY_OPTIONS)
if IS_READ_ONLY:  # as in `gensweep run -n | head`
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)

RELAY = Relay(sys.stderr)
FAILURES = recovery.FailureCollector()
logger.addFilter(FAILURES)


@contextlib.contextmanager
def exit_on_user_error():
    """Snakemake would add a traceback to any exception."""
    try:
        yield
    except UserError as error:
        print(escape_controls(f"error: {error}"), file=sys.stderr, flush=True)
        os._exit(2)


def read_profile():
    """The cluster's settings. Nodes get the same default resources as the main process."""
    with exit_on_user_error():
        defaults = {name: value.raw for name, value in (ARGS.default_resources or {}).items()}
        # A node has its GPU already, and srun takes only their number.
        return cluster.Profile.read(defaults | {"gpu_model": ""} if ON_NODE else defaults)


PROFILE = read_profile() if ON_CLUSTER else None


def get_cluster_hardware():
    """What the profile asks for timed jobs."""
    if ARGS.executor != "slurm":
        raise UserError(
            f"the {ARGS.executor} executor cannot give a timed job its machine. "
            "Use `--profile profiles/slurm`, or run on one machine."
        )
    cluster.check_directory(Path.cwd())
    cluster.check_overrides(ARGS.set_resources)
    return PROFILE.describe_hardware(*cluster.get_cluster_info(required=not IS_READ_ONLY))


def plan_sweep():
    """Plan in the main process alone, and return the sweep's last output."""
    if ON_NODE:
        return []
    from gensweep.launch.start import acquire_sweep_lock, start_sweep

    files = list_config_files([Path(file) for file in workflow.overwrite_configfiles])
    settings = dict(workflow.config_settings.config)
    with exit_on_user_error():
        request = RunOptions(
            forced=frozenset([EVERY_RULE] if ARGS.forceall else ARGS.forcerun or ()),
            refresh=bool(settings.pop("refresh", False)),
            cluster=get_cluster_hardware() if ON_CLUSTER else None,
        )
        if len(files) > 1 or settings:
            raise UserError("a sweep is one config file. Put every setting in it.")
        if USES_CONDA:
            conda_env.prepare_conda_jobs(ROOT / "envs" / "main.lock")
        if resumed := os.environ.pop(recovery.TARGET_VARIABLE, None):
            last = Path(resumed)
            acquire_sweep_lock(last.parents[1])
        else:
            sweep = start_sweep(files[0] if files else ROOT / "config.yaml", request, IS_READ_ONLY)
            last = sweep.graph.get_manifest(sweep.last)
    if ON_CLUSTER and not IS_READ_ONLY:
        cluster.allow_retries(ARGS.retries or 0)
        RELAY.start(last.parents[1] / "logs")
    return str(last)


def complete_sweep(target):
    from gensweep.launch.start import mark_forced_run_complete

    mark_forced_run_complete(Path(target).parents[1])
