"""The tiles of the `tilelang` backend, and their sizes. This much is known without TileLang."""

from typing import Any, NamedTuple

WARP, WARPGROUP = 32, 128
PRODUCER_REGISTERS = 24
STATISTICS = 4  # floats for each query and head: three, padded to the 16 bytes that the TMA moves

_WARPGROUP_ROWS = 64  # of a product
_REGISTERS = 1 << 16  # of a multiprocessor


class Tile(NamedTuple):
    """A row of a plan. Its held row r meets streamed row c if `low <= c - r <= high`."""

    row: Any  # of the tensor, for r = 0
    missing: Any  # held rows
    other_row: Any  # for c = 0
    other_missing: Any
    steps: Any
    low: Any
    high: Any
    head: Any  # 0 in a plan, and set by the block that takes the tile


FIELDS = len(Tile._fields)


def plan_shape(rows: int, sequences: int) -> tuple[int, int]:
    """A header and the smallest tiles. Each sequence and run of padding may have a partial one."""
    return 1 + rows // _WARPGROUP_ROWS + 2 * sequences + 1, FIELDS


class Tiling(NamedTuple):
    rows: int  # held by a tile: 64 for each consumer warpgroup
    step: int  # rows streamed at a time
    stages: int = 2
    blocks: int = 1  # on a multiprocessor
    staged: bool = True  # results pass through shared memory, which saves 10% on short sequences

    @property
    def consumers(self) -> int:
        return self.rows // _WARPGROUP_ROWS * WARPGROUP

    @property
    def threads(self) -> int:
        return self.consumers + WARPGROUP

    @property
    def consumer_registers(self) -> int:
        """All that the block was launched with and the producer gives up. They come in eights."""
        of_block = _REGISTERS // (self.blocks * self.threads) // 8 * 8 * self.threads
        return (of_block - PRODUCER_REGISTERS * WARPGROUP) // self.consumers // 8 * 8


class Tilings(NamedTuple):
    short: Tiling | None  # the forward of sequences that fit one such tile
    long: Tiling
    grad_queries: Tiling
    grad_keys: Tiling


# By head size.
TILINGS = {
    64: Tilings(Tiling(64, 64, blocks=2), Tiling(128, 128), Tiling(128, 128), Tiling(128, 64)),
    128: Tilings(
        Tiling(64, 64, blocks=2), Tiling(128, 128), Tiling(128, 64, 3), Tiling(128, 64, 3)
    ),
    256: Tilings(
        None,  # two blocks would each start with too few registers for a product this wide
        Tiling(128, 64, staged=False),
        Tiling(128, 32, staged=False),
        Tiling(128, 32, staged=False),
    ),
}
