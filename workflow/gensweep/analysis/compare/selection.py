"""Choosing the cells that a comparison looks at."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from gensweep.core.errors import UserError, suggest_choice

Row = dict[str, Any]


def parse_cell_filter(conditions: Sequence[str], rows: list[Row]) -> Callable[[Row], bool]:
    """A test for `COLUMN=VALUE` conditions. Values of one column are alternatives."""
    columns = dict.fromkeys(column for row in rows for column in row)
    accepted = defaultdict(set)
    for condition in conditions:
        column, separator, value = condition.partition("=")
        if not separator or column not in columns:
            raise UserError(
                f"--cells {condition}: write COLUMN=VALUE. {suggest_choice(column, columns)}"
            )
        accepted[column].add(value)

    def is_selected(row: Row) -> bool:
        return all(_format_value(row.get(column)) in values for column, values in accepted.items())

    if conditions and not any(map(is_selected, rows)):
        raise UserError(f"no cell has {' and '.join(conditions)}. Look at results.csv for values.")
    return is_selected


def _format_value(value: object) -> str:
    """As results.csv has it."""
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
