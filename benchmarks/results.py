"""The table of results with which a benchmark ends."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

PASSED = "ok"
MISSED = "MISSED"
FAILED = "FAILED"
SKIPPED = "skipped"
NOT_JUDGED = "not judged"

TABLE_JSON = "table.json"


class Row(NamedTuple):
    """One measurement. MISSED means that it misses its target, and FAILED that it did not run."""

    check: str
    status: str
    result: str = ""
    target: str = ""
    note: str = ""


def get_status(meets_target: bool, *, is_dry_run: bool = False) -> str:
    """Return the status of a measurement. A dry run judges nothing."""
    if is_dry_run:
        return NOT_JUDGED
    return PASSED if meets_target else MISSED


def print_progress(row: Row) -> Row:
    """Print `row` as soon as it is known, and return it."""
    print(*row, sep="  ", flush=True)
    return row


def report_results(rows: Sequence[Row], output_directory: Path | None = None) -> int:
    """Print the table and save it as table.txt and table.json. Return the exit status."""
    lines = [Row._fields, *rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    table = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    if output_directory:
        (output_directory / "table.txt").write_text(table + "\n")
        (output_directory / TABLE_JSON).write_text(json.dumps(rows))
    print(table)
    return int(any(row.status in (MISSED, FAILED) for row in rows))


def read_results(output_directory: Path) -> list[Row]:
    """Read the rows that `report_results` has saved."""
    return [Row(*cells) for cells in json.loads((output_directory / TABLE_JSON).read_text())]
