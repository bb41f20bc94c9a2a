"""The paged compressor and its planners."""

import itertools
import re
from functools import partial

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch._inductor.utils import run_and_get_code
from torch.export import Dim

import c128_inductor as c128
from tests.support import paged_reference, reference
from tests.support.accuracy import assert_accurate
from tests.support.harness import assert_same_bits
from tests.support.paged import (
    CHANNELS,
    HEAVY,
    LAUNCHERS,
    RINGS,
    SPARSE,
    Ring,
    assert_follows_the_formats,
    assert_same_state,
    columns,
)
from tests.support.paged_reference import COMPRESS, DECODE, SKIPPED, WRITE, pack, unpack, valid

DTYPES = [torch.float32, torch.bfloat16, torch.float16]

each_launcher = pytest.mark.parametrize("launcher", LAUNCHERS)
pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")


class Served:
    """A sequence in slot 1 of a buffer of NaN, fed behind a padding sequence of NaN."""

    def __init__(self, ring, tokens, ape, kv_buffer):
        self.ring, self.tokens, self.ape = ring, tokens, ape
        self.kv_buffer, self.length, self.entries = torch.full_like(kv_buffer, torch.nan), 0, {}

    def feed(self, count, rejected=0, decodes=False):
        """The next `count` tokens, and then `rejected` rows of NaN that are rolled back."""
        new, device = count + rejected, self.ape.device
        rows = self.tokens.new_full((1 + new, self.tokens.shape[1]), torch.nan)
        rows[1 : 1 + count] = self.tokens[self.length : self.length + count]
        state, end = (self.kv_buffer, rows, self.ape), self.length + new
        if decodes:
            plans = self.ring.plan_decode([(end, -1), (end, 1)], device)
            entries = c128.compress_decode(*state, *plans, overlap=self.ring.overlap)[1:]
        else:
            plans = self.ring.plan_prefill([(end, 1, -1), (end, new, 1)], device)
            entries = c128.compress_prefill(*state, *plans, overlap=self.ring.overlap)
        closed = range(self.length // self.ring.ratio, end // self.ring.ratio)
        self.entries |= zip(closed, entries, strict=False)
        self.length += count

    def result(self):
        return torch.stack([self.entries[i] for i in range(self.length // self.ring.ratio)])


def server(ring, rows, target):
    """What makes a new `Served` of one sequence, and that sequence's entries from one call."""
    kv_buffer, tokens, ape = ring.random_state(rows, target.device, target.dtype)
    new = partial(Served, ring, tokens, ape, kv_buffer)
    (whole := new()).feed(rows)
    return new, whole.result()


@given(
    ring=st.sampled_from([*RINGS, Ring(1, 1, False), Ring(1, 3, False), Ring(1, 2, True)]),
    sequences=st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300), st.integers(-1, 9))),
    spare_rows=st.integers(0, 200),
)
@example(ring=HEAVY, sequences=[(0, 65_536, 0)], spare_rows=0)
@example(ring=HEAVY, sequences=[(2**31 - 130, 129, 2**24 - 2)], spare_rows=0)
@example(ring=SPARSE, sequences=[(i % 9, 2, i) for i in range(2000)], spare_rows=0)
def test_the_planners_write_the_stated_bytes(device, ring, sequences, spare_rows):
    slots = [slot for *_, slot in sequences]  # a slot's later uses become padding
    sequences = [
        (old + new, new, slot if slots.index(slot) == i else -1)
        for i, (old, new, slot) in enumerate(sequences)
    ]
    plan_c, plan_w = ring.plan_prefill(sequences, device, spare_rows)
    groups, writes = paged_reference.plan_prefill(sequences, *ring)
    assert len(plan_c) == (sum(s[1] for s in sequences) + spare_rows) // ring.ratio + len(sequences)
    assert unpack(COMPRESS, plan_c[: len(groups)]) == valid(COMPRESS, plan_c) == groups
    assert valid(WRITE, plan_w) == writes

    sequences = [(length, slot) for length, _, slot in sequences if length]
    records = unpack(DECODE, *ring.plan_decode(sequences, device))
    for (length, slot), record in zip(sequences, records, strict=True):
        expected = paged_reference.decode_record(length, slot, ring.ratio, ring.ring_size)
        assert record[1] < 0 if slot < 0 else record == expected


@each_launcher
@pytest.mark.parametrize("ring", RINGS, ids=str)
def test_a_call_follows_the_formats(target, launcher, ring):
    rows, plans = ring.mixed_call(launcher, target.device)
    state = ring.random_state(rows, target.device, target.dtype, channels=3 * CHANNELS)
    assert_follows_the_formats(launcher, state, plans, ring.overlap)


@pytest.mark.parametrize(
    ("buffer_dtype", "dtype", "out_dtype"),
    [  # a GPU builds a library for each
        pytest.param(*mix, marks=[] if len(set(mix)) == 3 else [pytest.mark.slow])
        for mix in itertools.product(DTYPES, repeat=3)
    ],
    ids=str,
)
def test_the_buffer_the_input_and_the_output_have_their_own_dtypes(
    target, buffer_dtype, dtype, out_dtype
):
    for launcher in LAUNCHERS:
        rows, plans = HEAVY.mixed_call(launcher, target.device)
        kv_buffer, kv_input, ape = HEAVY.random_state(rows, target.device, dtype, buffer_dtype)
        state = kv_buffer, kv_input, ape.to(dtype)
        assert_follows_the_formats(launcher, state, plans, False, out_dtype=out_dtype)


def test_records_come_in_any_order_and_unread_pages_may_be_anything(target):
    groups = [(SKIPPED, 9, 9, -5, -5), (8, 9, 0, -1, 2**30), (4, 2, 5, -1, 3), (12, 5, 2, 7, -1)]
    writes = [(3, 29), (SKIPPED, 2**30), (0, 12), (3, 0)]  # two of them into pages that are read
    plans = pack(COMPRESS, groups, target.device), pack(WRITE, writes, target.device)
    state = SPARSE.random_state(10, target.device, target.dtype)
    assert_follows_the_formats("prefill", state, plans, overlap=True)


@each_launcher
def test_a_given_out_keeps_the_rows_that_no_record_fills(target, launcher):
    rows, plans = SPARSE.mixed_call(launcher, target.device)
    kv_buffer, *inputs = SPARSE.random_state(rows, target.device, target.dtype)
    expected = LAUNCHERS[launcher](kv_buffer.clone(), *inputs, *plans, overlap=True)
    out = torch.full_like(expected, 7)
    assert LAUNCHERS[launcher](kv_buffer, *inputs, *plans, overlap=True, out=out) is out
    assert_same_bits(out, expected.where(expected.any(1, keepdim=True), 7))


@each_launcher
@pytest.mark.parametrize("layout", ["apart", "transposed", "unaligned"])
def test_any_strides_give_the_same_result(target, launcher, layout):
    def laid_out(x):
        if layout == "transposed":
            return x.mT.contiguous().mT
        return torch.cat([x, x], -1).narrow(-1, int(layout == "unaligned"), x.shape[-1]).copy_(x)

    rows, plans = SPARSE.mixed_call(launcher, target.device)
    arguments = *SPARSE.random_state(rows, target.device, target.dtype), *plans
    strided = [laid_out(x) for x in arguments]
    expected = LAUNCHERS[launcher](*arguments, overlap=True)
    out = LAUNCHERS[launcher](*strided, overlap=True, out=laid_out(torch.zeros_like(expected)))
    assert_same_bits([out, strided[0]], [expected, arguments[0]])


@each_launcher
@pytest.mark.parametrize("rows", [0, 3])
def test_a_batch_that_is_empty_or_all_padding_writes_nothing(target, launcher, rows):
    kv_buffer, kv_input, ape = SPARSE.random_state(rows, target.device, target.dtype)
    sequence = (4, -1) if launcher == "decode" else (4, 1, -1)
    plans = getattr(SPARSE, f"plan_{launcher}")([sequence] * rows, target.device)
    before = kv_buffer.clone()
    out = LAUNCHERS[launcher](kv_buffer, kv_input.fill_(torch.nan), ape, *plans, overlap=True)
    assert_same_bits([out, kv_buffer], [kv_input.new_zeros(rows, CHANNELS), before])


@pytest.mark.parametrize("ring", RINGS, ids=str)
def test_one_call_gives_the_entries_of_the_formula(target, ring):
    new, ours = server(ring, 401, target)
    served = new()
    plain, exact = (
        reference.compress_one(*served.tokens.to(dtype).chunk(2, 1), served.ape, ring.overlap)
        for dtype in (target.dtype, torch.float64)
    )
    assert_accurate({"out": ours}, {"out": plain}, {"out": exact})


@given(
    ring=st.sampled_from(RINGS),
    cuts=st.lists(st.sampled_from([0, 1, 1, 1, 2, 3, 7, 126, 127, 128, 200]), max_size=8),
)
@example(ring=HEAVY, cuts=[127, 2])
@example(ring=HEAVY, cuts=[128, 1])
@example(ring=HEAVY, cuts=[1] * 129)
@example(ring=SPARSE, cuts=[1] * 17)
def test_the_entries_have_the_same_bits_however_a_sequence_is_cut(target, ring, cuts):
    new, whole = server(ring, sum(cuts) + ring.ratio, target)
    served = new()
    for count in [*cuts, ring.ratio]:
        served.feed(count, decodes=count == 1)
    assert_same_bits(served.result(), whole)


@pytest.mark.parametrize(
    ("ring", "prefixes"), [(Ring(128, 256, False), range(120, 129)), (Ring(4, 16, True), range(9))]
)
def test_rejected_drafts_leave_no_trace_in_a_longer_ring(target, ring, prefixes):
    rows = prefixes[-1] + 6 + ring.ratio
    new, whole = server(ring, rows, target)
    for prefix, accepted in itertools.product(prefixes, range(7)):
        served = new()
        served.feed(prefix)
        served.feed(accepted, rejected=6 - accepted)
        served.feed(rows - served.length)
        assert_same_bits(served.result(), whole)


@pytest.mark.parametrize("ring", [Ring(4, 8, False), Ring(4, 12, True)], ids=str)
def test_the_longest_stated_draft_can_be_rejected(target, ring):
    new, whole = server(ring, 24, target)
    for prefix in range(8, 12):
        served = new()
        served.feed(prefix)
        served.feed(1, rejected=ring.ring_size - ring.ratio * (1 + ring.overlap) + 1)
        served.feed(24 - served.length)
        assert_same_bits(served.result(), whole)


def test_a_slot_that_is_used_again_holds_no_trace(target):
    new, whole = server(SPARSE, 9, target)
    served = new()
    served.feed(0, rejected=23)
    for _ in range(9):
        served.feed(1, decodes=True)
    assert_same_bits(served.result(), whole)


def test_a_call_takes_65536_tokens(target):
    kv_buffer, kv_input, ape = HEAVY.random_state(65_536, target.device, target.dtype)
    plan_c, plan_w = HEAVY.plan_prefill([(65_537, 65_536, 2)], target.device)
    assert_follows_the_formats("prefill", (kv_buffer, kv_input, ape), (plan_c[-3:], plan_w), False)


def test_there_may_be_more_records_than_a_grid_has_rows(target):
    """At ratio 1 an entry is its token's kv."""
    _, kv_input, ape = Ring(1, 1, False).random_state(66_000, target.device, target.dtype)
    kv_buffer, slots = torch.zeros_like(kv_input), torch.arange(66_000, device=target.device)
    plan_d = c128.plan_decode(slots + 1, slots, ratio=1)
    entries = c128.compress_decode(kv_buffer[:, None], kv_input, ape, plan_d)
    torch.testing.assert_close(entries, kv_input[:, :CHANNELS])
    assert_same_bits(kv_buffer, kv_input)


@each_launcher
def test_opcheck_passes(target, launcher):
    rows, plans = SPARSE.mixed_call(launcher, target.device)
    state = SPARSE.random_state(rows, target.device, target.dtype)
    out = state[1].new_ones(len(plans[0]), CHANNELS)
    op = getattr(torch.ops.c128, f"paged_{launcher}").default
    verdicts = torch.library.opcheck(op, (*state, *plans, out, True, False, target.backend))
    assert set(verdicts.values()) == {"SUCCESS"}


class Step(torch.nn.Module):
    """Plans and runs a prefill, and then a decode of each sequence's next token."""

    def forward(self, kv_buffer, kv_input, ape, next_input, seq_lens, extend_lens, slots):
        ring = {"ratio": 4, "overlap": True}
        plans = c128.plan_prefill(
            seq_lens, extend_lens, slots, num_tokens=kv_input.shape[0], **ring
        )
        entries = c128.compress_prefill(kv_buffer, kv_input, ape, *plans, overlap=True)
        plan_d = c128.plan_decode(seq_lens + 1, slots, **ring)
        return entries, c128.compress_decode(kv_buffer, next_input, ape, plan_d, overlap=True)


BATCHES = [
    [(11, 9, 3), (5, 5, -1), (7, 7, 0)],
    [(23, 22, 1), (3, 1, 4)],
    [(3, 3, 2)] + [(9, 2, -1)] * 5,
]


def step_inputs(sequences, target):
    state = SPARSE.random_state(sum(s[1] for s in sequences), target.device, target.dtype)
    next_input = state[1][: len(sequences)] / 2
    return *state, next_input, *(x.clone() for x in columns(sequences, 3, target.device))


def assert_steps_as_eager(step, target, batches, compare=assert_same_bits):
    for sequences in batches:
        kv_buffer, *inputs = step_inputs(sequences, target)
        expected = kv_buffer.clone()
        compare(step(kv_buffer, *inputs), Step()(expected, *inputs))
        assert_same_state(kv_buffer, expected)


def export_step(target):
    rows, batch = {0: Dim("tokens", max=65_536)}, {0: Dim("sequences")}
    shapes = None, rows, None, batch, batch, batch, batch
    return torch.export.export(Step(), step_inputs(BATCHES[0], target), dynamic_shapes=shapes)


def test_compiled_code_hands_the_launchers_the_callers_buffer(target):
    step = torch.compile(Step(), fullgraph=True, dynamic=True)
    _, (source,) = run_and_get_code(assert_steps_as_eager, step, target, BATCHES[:1])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_steps_as_eager(step, target, BATCHES[1:])
    (buffer,) = set(re.findall(r"c128_paged_\w+\.\w+\([\w.]+\(kv_buffer=(arg\d+_1),", source))
    users = re.findall(rf"^ +([\w.]+)\(.*\b{buffer}\b", source, re.MULTILINE)
    launches = [f"c128_paged_{target.backend}.{launcher}" for launcher in LAUNCHERS]
    assert [user for user in users if not user.startswith("assert_")] == launches


def test_an_exported_program_hands_the_ops_the_callers_buffer(target):
    program = export_step(target)
    (buffer,) = (node for node in program.graph.nodes if node.name == "kv_buffer")
    assert [str(node.target) for node in buffer.users] == [
        f"c128.paged_{launcher}.default" for launcher in LAUNCHERS
    ]
    assert_steps_as_eager(program.module(), target, [*BATCHES, [(4, 1, 0)]])


def test_an_exported_program_decomposes(target):
    program = export_step(target).run_decompositions(c128.decompositions())
    assert "ops.c128" not in str(program.graph)
    assert_steps_as_eager(program.module(), target, BATCHES, torch.testing.assert_close)


@pytest.mark.slow
def test_aotinductor_updates_the_buffer(target, tmp_path):
    path = str(tmp_path / "step.pt2")
    torch._inductor.aoti_compile_and_package(export_step(target), package_path=path)
    assert_steps_as_eager(torch._inductor.aoti_load_package(path), target, BATCHES)


def test_a_cuda_graph_replays_the_planners_and_the_kernels(gpu, target):
    if target.device != gpu:
        pytest.skip("needs a GPU")
    static, graph = step_inputs(BATCHES[0], target), torch.cuda.CUDAGraph()
    Step()(*static)
    with torch.cuda.graph(graph):
        results = Step()(*static)

    def replay(*inputs):
        for held, given_now in zip(static, inputs, strict=True):
            held.copy_(given_now)
        graph.replay()
        inputs[0].copy_(static[0])
        return results

    assert_steps_as_eager(replay, target, [[(3, 1, -1), (19, 19, 1), (7, 1, 2)], BATCHES[0]])
