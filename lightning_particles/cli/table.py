"""Rows of results, for a spreadsheet."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_particles.search.labels import as_in_a_config

# A spreadsheet runs a cell that begins with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Text that a spreadsheet would run gets an apostrophe in front."""
    text = io.StringIO()
    writer = csv.writer(text)
    for row in (list(rows[0]), *(list(map(as_in_a_config, each.values())) for each in rows)):
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in row
        )
    return text.getvalue()
