"""Compares query results across systems that print the same values differently."""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import zip_longest
from pathlib import Path
from typing import Any

from servers import Row

# The standard's answers are rounded to cents, and its Q17 is off by three of them.
REFERENCE_ABSOLUTE = 0.01
REFERENCE_RELATIVE = 1e-7


def read_reference(path: Path) -> list[Row]:
    lines = [line for line in path.read_text().splitlines() if line.strip()]
    rows = [tuple(cell.strip() for cell in line.split("|")) for line in lines[1:]]
    if path.stem == "q11":
        # tpchgen 4 cuts the last digits off these part keys. DuckDB's answer still checks them.
        return [(None, *row[1:]) for row in rows]
    return rows


def same_as_reference(ours: Any, reference: str | None) -> bool:
    if reference is None:
        return True
    if isinstance(ours, Decimal | float):
        return math.isclose(
            ours, float(reference), abs_tol=REFERENCE_ABSOLUTE, rel_tol=REFERENCE_RELATIVE
        )
    return str(ours).strip() == reference


def same_as_duckdb(ours: Any, theirs: Any) -> bool:
    """Exact, except that DuckDB divides in floating point and does not pad `char`."""
    if isinstance(theirs, float) and ours is not None:
        return math.isclose(ours, theirs, rel_tol=1e-9)
    if isinstance(ours, str) and isinstance(theirs, str):
        return ours.rstrip(" ") == theirs.rstrip(" ")
    return bool(ours == theirs)


def first_difference(
    ours: Sequence[Row], expected: Sequence[Row], same: Callable[[Any, Any], bool]
) -> str | None:
    for number, (row, wanted) in enumerate(zip_longest(ours, expected, fillvalue=()), start=1):
        if len(row) != len(wanted) or not all(map(same, row, wanted)):
            return f"row {number} is {row}, not {wanted}"
    return None
