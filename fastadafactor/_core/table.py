"""Checked entries as numbers, for a backend that reaches tensors by their addresses."""

from typing import NamedTuple

from .._checks import Array
from .protocols import Entry

Axes = tuple[tuple[int, int], ...]  # lengths and strides in bytes, outermost first, merged where memory allows
Strided = tuple[tuple[int, Axes], ...]  # each operand that is not contiguous, and its axes


class Extent(NamedTuple):
    """A parameter is `slices` matrices, or as many single elements if it is not factored."""

    dtype: int  # as in `batch.DTYPE_CODES`
    grad_dtype: int
    factored: int
    slices: int
    rows: int
    columns: int
    whole_size: int  # these differ for a shard
    whole_rows: int
    whole_columns: int


class Table(NamedTuple):
    """Each field has a row for each entry."""

    entries: list[Entry]
    addresses: Array  # of each operand, then of a shard's row, column and slice sums; 0 where there is none
    streams: Array
    extents: Array
    strided: list[Strided]

    def among(self, rows: list[int]) -> "Table":
        """`rows` must rise."""
        if len(rows) == len(self.entries):
            return self
        entries, strided = [self.entries[row] for row in rows], [self.strided[row] for row in rows]
        return Table(entries, self.addresses[rows], self.streams[rows], self.extents[rows], strided)
