"""Cuts parameters into tiles, and lays out their scratch. A plan knows no address, so it serves many steps."""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._checks import Array
from ..._core.table import Extent, Strided, Table
from ..._native.batch import DTYPE_CODES
from .kernels import columns as column
from .kernels.lines import LINES
from .strides import walk_of
from .variants import TYPES, Formula, Tile, Variant

DTYPES = {code: getattr(torch, name) for name, code in DTYPE_CODES.items() if getattr(torch, name) in TYPES}
BLOCK = 2048  # elements that a program holds at once
WIDE_TILE, NARROW_TILE, RUN = Tile(16, 128, 8), Tile(128, 32, 2), Tile(1, BLOCK, 8)
LARGEST_SLICE = 16  # rows or columns
FULL_SIZE_OPERANDS = column.MAX_EXP_AVG_SQ.value + 1
SCRATCH = slice(column.ROW_SUMS.value, column.NEW_COLUMNS.value + 1)


class Traits(NamedTuple):
    """All that a plan depends on, of one parameter."""

    extent: Extent
    aligned: bool
    shares_sums: bool  # with other shards
    strided: Strided


class Layout(NamedTuple):
    variant: Variant
    fields: Array  # its row of `jobs`, with the lengths of its scratch arrays in place of their addresses


def trait_rows(table: Table) -> Array:
    aligned = np.bitwise_or.reduce(table.addresses[:, :FULL_SIZE_OPERANDS], axis=1) % 16 == 0
    return np.column_stack([table.extents, aligned, table.addresses[:, column.MEANS.value] != 0])


def chunks(length: int, chunk: int) -> int:
    return -(-length // chunk)


def family_and_tile(formula: Formula, traits: Traits) -> tuple[str, Tile]:
    extent = traits.extent
    if not extent.factored:
        return "adam" if formula.elementwise else "vectors", RUN
    if max(extent.rows, extent.columns) <= LARGEST_SLICE and not traits.shares_sums:
        rows, columns = (1 << (length - 1).bit_length() for length in (extent.rows, extent.columns))
        return "slices", Tile(rows, columns, BLOCK // (rows * columns))
    return "matrices", WIDE_TILE if extent.columns > NARROW_TILE.columns else NARROW_TILE


@lru_cache(maxsize=4096)
def layout_of(formula: Formula, traits: Traits) -> Layout | None:
    """None if no kernel takes such a parameter."""
    extent, dense = traits.extent, not traits.strided
    size, dtype, grad_dtype = extent.slices * extent.rows * extent.columns, *map(DTYPES.get, extent[:2])
    if not (size and dtype and grad_dtype):
        return None
    item_sizes = [dtype.itemsize, grad_dtype.itemsize, *[formula.state_dtype.itemsize] * 3, 4, 4]
    if (walk := walk_of(extent, traits.strided, item_sizes)) is None:
        return None
    family, tile = family_and_tile(formula, traits)
    (outer, inner, rows, columns), fields = walk.shape, np.zeros(column.FIELDS.value, np.int64)
    slices = outer * inner
    if family == "matrices":
        bands, stripes = chunks(rows, tile.rows * tile.strips), chunks(columns, tile.columns)
        tiles, fields[column.BANDS], fields[column.STRIPES] = slices * bands * stripes, bands, stripes
        lengths = rows, columns, 1, stripes * rows, bands * columns, chunks(rows, LINES.value), rows, columns
        fields[SCRATCH] = [slices * length for length in lengths]
    else:
        tiles = chunks(slices, tile.strips) if family == "slices" else chunks(size, tile.strips * tile.columns)
    fields[column.SLICES : column.SIZE] = slices, rows, columns, extent.whole_rows, extent.whole_columns
    fields[column.SIZE], fields[column.ITEM_SIZE], fields[column.TILES] = size, dtype.itemsize, tiles
    fields[column.INNER_SLICES], fields[column.STRIDES :] = inner, walk.strides
    aligned = dense and traits.aligned and columns % 8 == 0 and family != "slices"
    return Layout(Variant(formula, family, dtype, grad_dtype, dense, aligned, tile), fields)


def starts(lengths: Array) -> Array:
    return np.cumsum(lengths).reshape(lengths.shape) - lengths


def enumerated(owners: Array, counts: Array) -> Array:
    """Each row of `owners` as often as `counts` says, followed by 0, 1, 2 and so on."""
    return np.column_stack([np.repeat(owners, counts, 0), np.arange(counts.sum()) - np.repeat(starts(counts), counts)])


def uploaded(array: Array, device: torch.device) -> Tensor:
    """Without waiting. torch reuses a pinned block only once it has been copied."""
    tensor = torch.from_numpy(array)
    return tensor.clone() if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class Part(NamedTuple):
    jobs: list[int]
    work: Tensor  # a job and a tile for each program


class Plan:
    """Its jobs are the rows of a table that it has `taken`."""

    def __init__(self, formula: Formula, rows: Array, strided: list[Strided], device: torch.device) -> None:
        traits = [
            Traits(Extent(*extent), bool(aligned), bool(shares_sums), own)
            for (*extent, aligned, shares_sums), own in zip(rows.tolist(), strided, strict=True)
        ]
        layouts = [layout_of(formula, own) for own in traits]
        self.device, self.bytes = device, 0
        self.taken = [row for row, layout in enumerate(layouts) if layout]
        self.left = [row for row, layout in enumerate(layouts) if not layout]
        variants: dict[Variant, list[int]] = defaultdict(list)
        fields = self.fields = np.zeros((len(self.taken), column.FIELDS.value), np.int64)
        for job, layout in enumerate(filter(None, layouts)):
            variants[layout.variant].append(job)
            fields[job] = layout.fields
        tiles, lengths = fields[:, column.TILES], fields[:, SCRATCH]
        self.tiles, self.scratch = int(tiles.sum()), int(lengths.sum())
        fields[:, column.FIRST_TILE], fields[:, SCRATCH] = starts(tiles), 4 * starts(lengths)
        self.sizes = uploaded(np.array([traits[row].extent.whole_size for row in self.taken], np.float32), device)
        self.parts = {
            variant: Part(jobs, self.work(enumerated(np.array(jobs), tiles[jobs])))
            for variant, jobs in variants.items()
        }
        self.slices, self.lines = map(self.work, self.line_work())
        self.bytes += fields.nbytes

    def work(self, items: Array) -> Tensor:
        self.bytes += 4 * items.size
        return uploaded(np.ascontiguousarray(items, np.int32), self.device)

    def line_work(self) -> tuple[Array, Array]:
        """The matrices' (job, slice), and their (job, axis, slice, chunk of lines)."""
        matrices = np.flatnonzero(self.fields[:, column.BANDS])
        slices, lines = enumerated(matrices, self.fields[matrices, column.SLICES]), []
        for axis in (0, 1):
            lengths = self.fields[slices[:, 0], column.ROWS.value + axis]
            lines.append(enumerated(np.insert(slices, 1, axis, axis=1), -(-lengths // LINES.value)))
        return slices, np.concatenate(lines)
