"""The rows of metrics.jsonl: a training run's losses and validation scores."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from caffe_lite.errors import CaffeError
from caffe_lite.fileio.reading import read_text

MetricsRow = dict[str, Any]
"""`iteration` and `seconds`, with either losses or a validation score. See docs/commands.md."""


def read_metrics(path: Path) -> list[MetricsRow]:
    """Return the rows of a metrics file up to the first damaged line, or none if it is missing."""
    rows = []
    with suppress(CaffeError, ValueError, TypeError, RecursionError):
        for line in read_text(path).splitlines():
            rows.append(dict(json.loads(line)))
    return rows


def format_metrics(rows: Iterable[MetricsRow]) -> str:
    """Return `rows` as JSON lines."""
    return "".join(json.dumps(row) + "\n" for row in rows)


def get_validation_score(row: MetricsRow) -> float | None:
    """Return a detector's mAP or an RPN's average recall, or None for a row of losses."""
    return row.get("mAP", row.get("recall"))


def find_best_row(rows: Sequence[MetricsRow]) -> MetricsRow | None:
    """Return the row with the highest validation score. The latest row wins a tie."""
    scored_rows = [row for row in rows if get_validation_score(row) is not None]
    return max(reversed(scored_rows), key=lambda row: get_validation_score(row) or 0, default=None)
