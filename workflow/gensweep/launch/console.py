"""Snakemake's log, reduced to what a user of the sweep needs while its progress is quiet."""

import logging
import re
import signal
from typing import Any

from snakemake.logging import DefaultFilter, DefaultFormatter

# These have no event by which `--quiet progress` could drop them, and would bury the jobs' lines.
IGNORED_PREFIXES = (
    *("Activating conda", "Assuming", "Building DAG", "Cleaning up SLURM log", "Complete log"),
    *("Conda env", "Elapsed", "Execute ", "Exiting because a job", "Missing metadata"),
    *("Nothing to be done", "Select jobs", "Shutting down", "Using shell"),
    "WorkflowError:\nAt least one job",
)
INTERRUPTED_PREFIX = "Terminating processes on user request"
JOB_EXIT = re.compile(
    r"RuleException:\nCalledProcessError .*/(\w+)\.smk.*(?:exit status (\d+)|died with <.*?(\d+)>)",
    re.DOTALL,
)
REPORTED_STATUSES = (1, 128 + signal.SIGINT)  # the job has printed its error, or was interrupted
SUBMITTED = re.compile(r"Job \d+ has been submitted with SLURM jobid (\S+) .*/rule_(\w+)/")


class ConsoleFormatter(logging.Formatter):
    """Formats a record as an empty string to drop it."""

    def __init__(self, settings: Any) -> None:
        quiet, self.is_dry_run = settings.quiet or (), settings.dryrun
        flags = settings.debug_dag, settings.verbose, settings.dryrun, settings.printshellcmds
        self.default_filter = DefaultFilter(quiet, *flags)
        self.default_formatter = DefaultFormatter(quiet, settings.show_failed_logs)
        self.is_brief = any(level.name == "PROGRESS" for level in quiet)
        self.has_job_table = False

    def format(self, record: logging.LogRecord) -> str:
        text = self._reword(vars(record), record.getMessage()) if self.is_brief else None
        if text is None and self.default_filter.filter(record):
            text = self.default_formatter.format(record)
        return "" if text in (None, "None") else str(text)

    def _reword(self, fields: dict[str, Any], text: str) -> str | None:
        event = getattr(fields.get("event"), "name", None)
        if event == "RUN_INFO" and self.is_dry_run and not self.has_job_table:
            self.has_job_table = True
            return text
        if event == "JOB_ERROR" and fields["rule_msg"]:  # a local job prints its own error
            return f"error: {describe_cluster_failure(fields)}"
        if ended := JOB_EXIT.match(text):
            return _describe_local_failure(ended[1], int(ended[2] or 128 + int(ended[3])))
        if text.startswith(INTERRUPTED_PREFIX):
            return "Stopping. The same command goes on from here."
        if submitted := SUBMITTED.match(text):
            return f"Submitted {submitted[2]} as SLURM job {submitted[1]}"
        return "" if text.startswith(IGNORED_PREFIXES) else None


def _describe_local_failure(stage: str, status: int) -> str:
    if status in REPORTED_STATUSES:
        return ""
    is_killed = status == 128 + signal.SIGKILL
    cause = "was killed, most likely for lack of memory" if is_killed else f"exited with {status}"
    return f"error: a job of {stage} {cause}. The same command goes on from here."


def describe_cluster_failure(fields: dict[str, Any]) -> str:
    """The cause and the logs, from the fields of a JOB_ERROR record."""
    cause = re.split(r"Detailed failure|For further error|\n +sbatch call", fields["rule_msg"])[0]
    logs = f" See {' and '.join(fields['log'])}" if "external_jobid" in fields["aux"] else ""
    return f"{fields['rule_name']}: {cause.strip()}{logs}"
