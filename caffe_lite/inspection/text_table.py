"""Plain-text tables with aligned columns."""

from collections.abc import Container, Sequence
from itertools import zip_longest


def format_table(
    headers: Sequence[str], rows: Sequence[Sequence[str]], *, right_aligned: Container[int] = ()
) -> str:
    """Format `rows` under `headers`, with two spaces between columns.

    Args:
        headers: The title of each column.
        rows: The cells of each row. A row may omit its last cells, and a cell may hold several
            lines.
        right_aligned: The indices of the columns to align on the right.
    """
    lines = [headers]
    for row in rows:
        lines += zip_longest(*(cell.split("\n") for cell in row), fillvalue="")
    widths = [max(map(len, column)) for column in zip_longest(*lines, fillvalue="")]

    def format_line(cells: Sequence[str]) -> str:
        padded_cells = (
            cell.rjust(width) if column in right_aligned else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(cells, widths))
        )
        return "  ".join(padded_cells).rstrip()

    return "\n".join(map(format_line, lines))
