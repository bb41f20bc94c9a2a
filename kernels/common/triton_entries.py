"""Which entries a token sees, inside a Triton kernel."""

import triton
import triton.language as tl

from c128_inductor.kernels.common.triton_table import (
    ENTRY_ROW,
    LENGTH,
    POSITION,
    QUERY_ROW,
    cell,
    owner,
)


@triton.jit
def check_entry_rows(
    table: tl.tensor, sequences: tl.tensor, entry_rows: tl.tensor, RATIO: tl.constexpr
) -> None:
    """Assert that the batch's entries fit. Checking the last sequence is enough."""
    if tl.program_id(0) == 0:
        last = sequences - 1
        tokens = cell(table, last, POSITION) + cell(table, last, LENGTH)
        fits = cell(table, last, ENTRY_ROW) + tokens // RATIO <= entry_rows
        tl.device_assert(fits, "c128: the entries have too few rows for this batch")


@triton.jit
def visible(
    table: tl.tensor,
    sequence: tl.tensor,
    index: tl.tensor,
    entry_rows: tl.tensor,
    RATIO: tl.constexpr,
) -> tl.tensor:
    """How many entries the sequence's query token `index` sees, none of them past `entry_rows`."""
    count = (cell(table, sequence, POSITION) + index + 1) // RATIO
    count = tl.minimum(count, tl.maximum(entry_rows - cell(table, sequence, ENTRY_ROW), 0))
    return tl.where(index < cell(table, sequence, LENGTH), count, 0).to(tl.int32)


@triton.jit
def entries_of(
    table: tl.tensor,
    sequences: tl.tensor,
    row: tl.tensor,
    entry_rows: tl.tensor,
    RATIO: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For a query row: the row of its sequence's entry 0, and how many entries it sees."""
    sequence = owner(table, sequences, row, QUERY_ROW)
    index = row - cell(table, sequence, QUERY_ROW)
    return cell(table, sequence, ENTRY_ROW), visible(table, sequence, index, entry_rows, RATIO)


@triton.jit
def listed(
    indices: tl.tensor, slot: tl.tensor, slots: tl.tensor, first_entry: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The rows of the entries in some of a token's `slots`, and whether it sees them."""
    entry = tl.load(indices + slot, slot < slots, -1)
    return first_entry + entry, (entry >= 0) & (entry < count)
