"""The tiles and configs of the `tilelang` backend. Importing this does not import TileLang."""

from typing import Any, NamedTuple

WARP, WARPGROUP = 32, 128
PRODUCER_REGISTERS = 24
SHORT_STEP = 64  # in the backward, a longer one leaves no room to work ahead
STATISTICS = 4  # floats for each query and head: three, padded to the 16 bytes that the TMA moves

_WARPGROUP_ROWS = 64  # of a product
_REGISTERS = 1 << 16  # of a multiprocessor


class WorkTile(NamedTuple):
    """A row of a plan. Its held row r is paired with streamed row c if `low <= c - r <= high`."""

    row: Any  # of the tensor, for r = 0
    missing: Any  # how many of the first held rows lie before the sequence
    other_row: Any  # for c = 0
    other_missing: Any  # the same for the streamed rows
    steps: Any
    low: Any
    high: Any
    head: Any  # 0 in a plan, and set by the block that takes the tile
    sequence: Any = 0
    position: Any = 0  # for r = 0
    other_position: Any = 0  # for c = 0
    overlap: Any = 0  # for a tile of keys: how many of its steps the previous tile has too
    first_step: Any = 0  # for the same: it runs from this step down, and then from its last down
    unused: Any = 0  # these pad a row of the plan to whole vectors
    unused_2: Any = 0
    unused_3: Any = 0


FIELDS = len(WorkTile._fields)
PLAN_COLUMNS = 2 * FIELDS  # two plans lie side by side


def plan_shape(rows: int, sequences: int) -> tuple[int, int]:
    """Room for a header and the smallest tiles. Each sequence, and each run of padding, may add a
    partial tile."""
    return 1 + rows // _WARPGROUP_ROWS + 2 * sequences + 1, PLAN_COLUMNS


class Config(NamedTuple):
    rows: int  # held by a tile: 64 for each consumer warpgroup
    step: int  # rows streamed at a time
    stages: int = 2
    blocks: int = 1  # on a multiprocessor
    parts: int = 0  # stages for its parts of grad_q, if it holds keys and computes those

    @property
    def consumers(self) -> int:
        return self.rows // _WARPGROUP_ROWS * WARPGROUP

    @property
    def threads(self) -> int:
        return self.consumers + WARPGROUP

    @property
    def consumer_registers(self) -> int:
        """For each consumer thread: what the block starts with, less the producer's share.

        Registers are allocated in multiples of eight.
        """
        of_block = _REGISTERS // (self.blocks * self.threads) // 8 * 8 * self.threads
        return (of_block - PRODUCER_REGISTERS * WARPGROUP) // self.consumers // 8 * 8


class Configs(NamedTuple):
    short: Config | None  # the forward of sequences that fit one such tile
    long: Config
    grad_queries: Config
    grad_keys: Config
    fused: Config | None = None  # does the work of both in five products, not seven, without mods


# By the head sizes of the keys and of the values.
CONFIGS = {
    (64, 64): Configs(
        Config(64, 64, blocks=2),
        Config(192, 128),
        Config(128, 64, 3),
        Config(128, 64, 3),
        Config(128, 128, parts=2),
    ),
    (128, 128): Configs(
        Config(64, 64, blocks=2),
        Config(128, 128, 3),
        Config(128, 64, 3),
        Config(128, 64, 3),
        Config(128, 64, parts=2),
    ),
    (192, 128): Configs(None, Config(128, 128), Config(128, 64, 3), Config(128, 32, 3)),
    (256, 256): Configs(
        None,  # two blocks would each start with too few registers for a product this wide
        Config(128, 80),
        Config(128, 32),
        Config(128, 32),
    ),
}
