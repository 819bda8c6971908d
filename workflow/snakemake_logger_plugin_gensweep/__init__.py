"""`--logger gensweep`. Snakemake finds it by this package's name, for every workflow it runs."""

import logging
import sys

from snakemake_interface_logger_plugins.base import LogHandlerBase

from gensweep.launch.console import ConsoleFormatter


class LogHandler(LogHandlerBase):
    """Writes what `ConsoleFormatter` keeps, in place of Snakemake's terminal output."""

    writes_to_stream = has_filter = has_formatter = True
    writes_to_file = needs_rulegraph = False

    def __post_init__(self) -> None:
        self.setFormatter(ConsoleFormatter(self.common_settings))

    def emit(self, record: logging.LogRecord) -> None:
        if text := self.format(record):
            print(text, file=sys.stdout if self.common_settings.dryrun else sys.stderr, flush=True)
