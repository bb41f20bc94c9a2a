"""What the Triton kernels share, the planners, and the harness that runs them without a GPU."""

import pytest
import torch

import c128_inductor as c128
from c128_inductor._ops.planning import plan
from c128_inductor.kernels.common.triton_table import QUERY_ROW, cell, find_tile, tile_count
from c128_inductor.kernels.runtime import triton_host
from tests.support.harness import assert_same_bits, offsets_of
from tests.support.triton_harness import ARCHITECTURES, compiled_for, tl, triton

CPU = torch.device("cpu")


def plans(offsets, lengths=None, rows=10**6):
    table = c128.Batch(offsets, rows, ratios=[4], lengths=lengths)._table()
    if lengths is not None:
        return table
    chunk_offsets, _ = c128.prepare_chunk_offsets(offsets, 16, num_tokens=rows // 8)
    indices = c128.prepare_chunk_indices(offsets, 16, num_tokens=rows // 8)
    return table, c128.prepare_lens(offsets), chunk_offsets, indices


@pytest.mark.parametrize(("sequences", "dtype"), [(0, torch.int64), (2100, torch.int32)])
def test_the_planners_equal_their_definitions(interpreter, sequences, dtype):
    lengths = torch.randint(0, 40, [sequences])
    offsets = offsets_of(lengths.tolist(), interpreter, dtype)
    ours = plans(offsets), plans(offsets + 3, lengths // 2)
    with c128.use_backend("torch"):
        assert_same_bits(ours, (plans(offsets), plans(offsets + 3, lengths // 2)))


@pytest.mark.parametrize(
    ("offsets", "message"),
    [([1, 3], "start at 0"), ([0, 3, 2], "not decrease"), ([0, 9], "end within")],
)
def test_the_planners_assert_on_wrong_offsets(interpreter, offsets, message):
    with pytest.raises(AssertionError, match=f"offsets must {message}"):
        c128.Batch(torch.tensor(offsets), 8)
    with pytest.raises(AssertionError, match=f"offsets must {message}"):
        c128.prepare_chunk_indices(torch.tensor(offsets), 4, num_tokens=8)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_planner_compiles_once_with_its_assertions(architecture):
    with compiled_for(architecture) as launches:
        for lengths in [1], [16] * 16, [5, 6, 7]:
            plans(offsets_of(lengths, "cpu"), rows=8 * sum(lengths))
    assert len({launch.key for launch in launches}) == 2
    assert all("__assertfail" in launch.ptx for launch in launches)


def test_the_planners_assertions_name_the_argument():
    offsets = offsets_of([5], "cpu")
    with compiled_for("sm_90") as launches:
        plan(offsets=offsets, lengths=None, rows=5, ratio=4, name="kv_offsets")
    message = ", ".join(map(str, b"c128: kv_offsets must not decrease"))  # PTX lists the bytes
    assert message in launches[0].ptx


@triton.jit
def mark_owners(table, sequences, rows, owners, SIZE: tl.constexpr, PLACES: tl.constexpr):
    tile = tl.program_id(0)
    sequence, place, span = find_tile(table, sequences, rows, tile, QUERY_ROW, SIZE, PLACES)
    places = place + tl.arange(0, SIZE)
    first = cell(table, sequence, QUERY_ROW) * PLACES
    tl.store(owners + first + places, sequence, places < span * PLACES)


@pytest.mark.parametrize(("sequences", "places"), [(0, 1), (1, 3), (32, 1), (70, 3)])
def test_tiles_cover_every_row_once(interpreter, sequences, places):
    offsets = offsets_of(torch.randint(0, 9, [sequences]).tolist(), interpreter) + 5
    rows = int(offsets[-1]) + 7
    table = c128.Batch(offsets, rows, lengths=offsets.diff() // 2)._table()
    owners = table.new_empty(rows, places)
    mark_owners[(tile_count(rows, sequences, 8, places),)](
        table, sequences, rows, owners, 8, places
    )
    expected = torch.searchsorted(offsets[:-1], torch.arange(rows), right=True) - 1
    assert (owners == expected[:, None]).all()


@triton.jit
def square(x, SIZE: tl.constexpr, PRECISION: tl.constexpr):
    cells = x + tl.arange(0, 32)[:, None] * SIZE + tl.arange(0, SIZE)
    product = tl.dot(tl.load(cells), tl.trans(tl.load(cells + 1)), input_precision=PRECISION)
    tl.store(x + tl.arange(0, 32), tl.sum(product, 1))


def test_the_first_tile_that_fits_is_launched():
    x, tiles = torch.zeros(1, dtype=torch.float16), [{"SIZE": 2048}, {"SIZE": 32}, {"SIZE": 16}]
    with compiled_for("sm_86") as launches:
        triton_host.launch(square, [1], tiles, CPU, x, PRECISION="ieee")
        with pytest.raises(triton.OutOfResources):
            triton_host.launch(square, [1], tiles[:1], CPU, x, PRECISION="ieee")
    assert [launch.options["SIZE"] for launch in launches] == [32]


@pytest.mark.parametrize(
    ("programs", "elements", "precision", "message"),
    [(1, 512, "ieee", "outside"), (2, 513, "ieee", "race"), (1, 513, "tf32", "round to tf32")],
)
def test_the_interpreter_refuses_what_a_card_would_get_wrong(
    interpreter, programs, elements, precision, message
):
    with pytest.raises(AssertionError, match=message):
        square[(programs,)](torch.zeros(elements), 16, precision)
