"""The Triton kernels of compressed, sparse, jagged and decode attention, interpreted and compiled.

On a GPU, the tests that take `target` run these kernels too.
"""

import contextlib
import re
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nested import nested_tensor_from_jagged

import c128_inductor as c128
from c128_inductor.kernels.attention.compressed import triton as attention
from c128_inductor.kernels.attention.shared.flash import launch
from c128_inductor.kernels.common import pages
from tests.support import jagged, reference, sparse
from tests.support.decode import Step
from tests.support.harness import (
    assert_matches,
    assert_same_bits,
    deterministic,
    gradient_like,
    offsets_of,
    pick,
    random_indices,
    random_inputs,
    run,
)
from tests.support.serving import HEAVY, SLIDING, Server, Stack, spoil
from tests.support.targets import GPUS
from tests.support.triton_harness import ARCHITECTURES, compiled_for, interpreted

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
OPTIONS = {"ratio": 4, "window": 9, "q_norm_eps": 1e-6}
MOST_SPILLED = 384  # bytes of a thread. A tile too large for the registers spills thousands.
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def small_tiles(interpreter, monkeypatch):
    """The interpreter, with tiles so small that a few tokens take several steps."""
    monkeypatch.setattr(launch, "configs_for", lambda *_: [{"ROWS": 32, "KEYS": 16}])


def inputs_for(rows, dtype=BF16, heads=3, channels=24, pairs=3):
    inputs = random_inputs(rows, "cpu", dtype, heads=heads, channels=channels, pairs=pairs)
    entries = torch.randn(rows // 4 + 2, channels, dtype=dtype)
    return pick(inputs, "q", "kv", "sink", "cos", "sin") | {"entries": entries}


def attend(lengths, q, kv, entries=None, cos=None, sin=None, **options):
    options |= {"offsets": offsets_of(lengths, "cpu"), "return_lse": True}
    rope = None if cos is None else (cos, sin)
    return c128.compressed_attention(q, kv, entries, rope=rope, **OPTIONS | options)


def check(lengths, inputs, **options):
    plain = partial(reference.attention, lengths, **OPTIONS | options)
    assert_matches(partial(attend, lengths, **options), plain, inputs)


@pytest.mark.parametrize(
    ("dtype", "heads", "channels", "pairs", "options"),
    [
        (BF16, 3, 24, 3, {}),
        (FP32, 1, 7, 2, {"window": 50, "scale": -0.3}),
        slow(FP16, 40, 16, 8, {"window": 10**12, "ratio": 7}),
        slow(BF16, 2, 128, 32, {"window": 1, "q_norm_eps": 0.5}),
    ],
    ids=str,
)
def test_attention_matches_the_formula(small_tiles, dtype, heads, channels, pairs, options):
    inputs = inputs_for(83, dtype, heads, channels, pairs)
    if heads == 1:  # two errors of a single number cannot be compared
        del inputs["sink"]
    check([3, 0, 77], inputs, **options)


@pytest.mark.parametrize("extras", [(), slow(("entries",)), slow(("cos", "sin"))], ids=str)
def test_attention_needs_none_of_its_options(small_tiles, extras):
    check([30, 9], pick(inputs_for(39), "q", "kv", *extras), q_norm_eps=None)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
@pytest.mark.parametrize(("heads", "dtype"), [(3, torch.int32), slow(40, torch.int64)], ids=str)
def test_listed_entries_match_the_formula(small_tiles, mode, heads, dtype):
    with mode():
        check([2, 17], inputs_for(20, heads=heads), indices=random_indices(20, 18, "cpu").to(dtype))


def test_sequences_may_start_in_the_middle_and_share_their_keys(small_tiles):
    """Tokens 20..29 and 34..49 of one sequence, whose keys start at 12, behind an empty one."""
    queries = [*range(20, 30), *range(34, 50)]
    table = torch.tensor([[0, 0, 0, 8, 0], [0, 10, 20, 8, 0], [10, 16, 34, 22, 0]]).int()

    def ours(q, kv, entries, sink, cos, sin):
        tensors = (q[queries], kv[12:], entries, table, sink, cos[queries], sin[queries])
        return torch.ops.c128.attention_forward(*tensors, 4, 9, 0.1, 1e-6, None, "triton")

    def plain(**tensors):
        return tuple(x[queries] for x in reference.attention([50], **tensors, **OPTIONS, scale=0.1))

    assert_matches(ours, plain, inputs_for(50))


@pytest.mark.parametrize("listed", [False, slow(True)])
def test_a_sequence_has_the_same_bits_alone_and_between_nan(small_tiles, listed):
    inputs, indices = inputs_for(33), random_indices(33, 3, "cpu", most=5)
    own = {name: slice(9, 30) for name in [*inputs, "out", "lse"]} | {"entries": slice(2, 7)}
    del own["sink"], inputs["sink"]

    def among_nan(x, rows):
        return torch.full_like(x, torch.nan).slice_scatter(x[rows], 0, rows.start, rows.stop)

    with deterministic():
        alone = run(
            partial(attend, [21], indices=indices[9:30] if listed else None),
            {name: x[own[name]] for name, x in inputs.items()},
            lambda x: gradient_like(x.new_empty(33, *x.shape[1:]))[9:30],
        )
        among = run(
            partial(attend, [9, 21], indices=indices if listed else None),
            {name: among_nan(x, own[name]) for name, x in inputs.items()},
            lambda x: among_nan(gradient_like(x), own["q"]),
        )
    assert_same_bits({name: x[own[name]] for name, x in among.items()}, alone)
    assert not any(x[own[name].stop :].any() for name, x in among.items())


def test_an_extreme_sink_takes_all_the_weight_or_none(small_tiles):
    inputs = pick(inputs_for(1, heads=4), "q", "kv")
    inputs["sink"] = torch.tensor([-torch.inf, -1e4, 1e4, torch.inf])
    results = run(lambda **tensors: attend([1], **tensors)[0], inputs)
    assert_same_bits(results["out"][0], torch.tensor([[1], [1], [0], [0]]) * inputs["kv"])
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize(("lengths", "rows"), [([], 0), ([], 3), ([0, 0], 3)])
def test_a_batch_without_tokens_gives_zeros(small_tiles, lengths, rows):
    results = run(partial(attend, lengths), inputs_for(rows))
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize(
    ("dtype", "kv_heads", "options"),
    [
        (BF16, 2, {"causal": True, "window": 50}),
        (FP32, 1, {}),
        slow(FP16, 6, {"causal": True, "scale": -0.3}),
    ],
    ids=str,
)
def test_jagged_attention_matches_the_formula(small_tiles, dtype, kv_heads, options):
    inputs = jagged.inputs_for(50, 90, "cpu", dtype, heads=6, kv_heads=kv_heads, channels=20)
    jagged.check([25, 0, 17, 5], [70, 9, 7, 0], inputs, **options)


def test_a_query_that_sees_no_key_gives_zero_and_no_gradient(small_tiles):
    inputs = jagged.inputs_for(8, 2, "cpu", BF16, sink=False)
    results = run(partial(jagged.packed, [5, 3], [2, 0], causal=True), inputs)
    blind = [0, 1, 2, 5, 6, 7]
    assert not results["out"][blind].any() and not results["q"][blind].any()
    assert results.pop("lse")[blind].isneginf().all()
    assert all(x.isfinite().all() and x.any() for x in results.values())


def test_holes_full_of_nan_and_any_strides_do_not_matter(small_tiles):
    offsets, lengths = torch.tensor([3, 20, 30]), torch.tensor([12, 5])
    rows = [*range(3, 15), *range(20, 25)]

    def nested(x, order):
        values = torch.empty_permuted((30, *x.shape[1:]), order, dtype=x.dtype).fill_(torch.nan)
        values[rows] = x
        return nested_tensor_from_jagged(values, offsets, lengths)

    def ours(q, k, v, sink):
        q, k, v = nested(q, (1, 0, 2)), nested(k, (1, 0, 2)), nested(v, (2, 1, 0))
        out = c128.jagged_attention(q, k, v, sink=sink).values()
        assert not out[sorted({*range(30)} - {*rows})].any()
        return out[rows]

    def plain(**tensors):
        return jagged.plain([12, 5], [12, 5], **tensors)[0]

    assert_matches(ours, plain, jagged.inputs_for(17, 17, "cpu", BF16, heads=4))


@pytest.mark.slow
def test_a_tile_of_keys_finds_its_sequences_among_many_empty_ones(small_tiles):
    lengths = [5, *[0] * 140, 6, 3]
    jagged.check(lengths, lengths, jagged.inputs_for(14, 14, "cpu", BF16), causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_86", "sm_90"])
def test_the_tiles_of_a_card_give_right_results(architecture):
    with interpreted(GPUS[architecture]):
        check([3, 21], inputs_for(24, heads=64, channels=512, pairs=32))
        inputs = jagged.inputs_for(300, 300, "cpu", BF16, heads=2, channels=128, sink=False)
        jagged.check([290, 10], [290, 10], inputs, causal=True)


@pytest.mark.parametrize(
    ("architecture", "stored", "sizes"),
    [
        ("sm_86", BF16, {}),
        ("sm_86", FP16, {"listed": True}),
        ("sm_86", pages.FP8, {"channels": 192, "pairs": 32}),
        slow("sm_90", pages.FP8, {"channels": 512, "pairs": 32, "heads": 20}),
    ],
    ids=str,
)
def test_decode_equals_its_definition_and_reads_no_unused_memory(architecture, stored, sizes):
    with interpreted(GPUS[architecture]._replace(multiprocessors=10)):
        Step([(700, 1), (0, 0), (62, 3), (0, 1)], stored, **sizes).check("triton")


def test_deterministic_decode_does_not_depend_on_the_rest_of_the_batch():
    step = Step([(1300, 1), (5, 3)], BF16)
    with interpreted(GPUS["sm_86"]._replace(multiprocessors=3)), deterministic():
        alone, among = step.decode("triton", sequences=1), step.decode("triton")
    assert_same_bits(alone, {name: x[:1] for name, x in among.items()})


@pytest.mark.slow
def test_a_cache_serves_prompts_and_steps_as_the_stateless_layers_do(interpreter):
    server = Server(Stack((HEAVY, SLIDING)), max_sequences=2, max_tokens=256)
    spoil(server.cache)
    for counts in {0: 20}, {0: 1, 1: 18}, {1: 2, 0: 1}:
        server.feed(counts)


def test_a_head_too_wide_for_a_tile_is_declined(interpreter):
    with pytest.raises(ValueError, match=r"at most 512 channels in torch\.float32, not 513"):
        attend([1], **inputs_for(1, FP32, channels=513))


def train_flash(lengths, dtype=BF16, channels=512, **options):
    inputs = inputs_for(sum(lengths), dtype, heads=64, channels=channels, pairs=32)
    run(partial(attend, lengths, window=128, **options), inputs)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
@pytest.mark.parametrize(
    ("dtype", "heads", "channels", "value_dim"),
    [(BF16, 3, 24, 17), slow(FP32, 1, 7, None), slow(FP16, 40, 50, 8), slow(BF16, 16, 576, 512)],
    ids=str,
)
def test_sparse_attention_matches_the_formula(small_tiles, mode, dtype, heads, channels, value_dim):
    inputs = sparse.inputs_for(11, 47, "cpu", dtype, heads, channels)
    indices = random_indices(11, 20, "cpu", most=26)
    with mode():
        sparse.check([4, 0, 2, 4], [17, 4, 0, 24], indices, inputs, value_dim=value_dim)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
@pytest.mark.parametrize("k", [0, 2])
def test_sparse_attention_skips_padding_and_numbers_that_are_no_key(small_tiles, mode, k):
    """There is no sink, and the second token sees no key."""
    inputs = pick(sparse.inputs_for(3, 4, "cpu", FP32), "q", "kv")
    inputs["kv"][3] = inputs["q"][2] = torch.nan
    indices = torch.tensor([[2, 0], [2**40, -1], [0, 1]])[:, :k]
    function = partial(sparse.packed, [2], [3], indices, value_dim=16)
    with mode():
        ours = run(function, inputs)
    with c128.use_backend("torch"):
        torch.testing.assert_close(ours, run(function, inputs))


def train_latent(lengths):
    inputs = sparse.inputs_for(*[sum(lengths)] * 2, "cpu", BF16, heads=64, channels=576)
    indices = torch.zeros(sum(lengths), 2048, dtype=torch.int32)
    for mode in contextlib.nullcontext, deterministic:
        with mode():
            run(partial(sparse.packed, lengths, lengths, indices, value_dim=512), inputs)


def train_listed(lengths):
    for mode in contextlib.nullcontext, deterministic:
        with mode():
            train_flash(lengths, indices=torch.zeros(sum(lengths), 512, dtype=torch.int32))


def train_jagged(lengths, dtype=BF16, channels=128):
    inputs = jagged.inputs_for(*[sum(lengths)] * 2, "cpu", dtype, kv_heads=8, channels=channels)
    run(partial(jagged.packed, lengths, lengths, causal=True), inputs)


def decode_flash(lengths, stored=BF16):
    Step([(300, length) for length in lengths], stored, heads=64, channels=512, pairs=32).decode(
        "triton"
    )


def compile_batches(work, architecture):
    """The attention kernels that `work` launches. Other batches compile nothing more."""
    unplanned = mock.patch.object(attention, "require_entry_rows")  # no kernel writes the table
    with compiled_for(architecture) as launches, unplanned:
        work([3, 20])
        kernels = {x.key: x for x in launches if x.name != "_plan"}
        for lengths in [1], [16] * 16:
            work(lengths)
    assert {x.key for x in launches if x.name != "_plan"} == kernels.keys()
    return kernels.values()


FLASH_WORK = train_flash, train_listed, decode_flash


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "work",
    [
        train_flash,
        train_jagged,
        slow(train_listed),
        slow(train_latent),
        slow(decode_flash),
        slow(partial(train_jagged, dtype=FP16, channels=64), id="train_jagged-64"),
        slow(partial(train_jagged, channels=72), id="train_jagged-72"),
        slow(partial(train_jagged, channels=256), id="train_jagged-256"),
    ],
)
def test_the_kernels_fit_a_card_prefetch_and_hardly_spill(architecture, work):
    for kernel in compile_batches(work, architecture):
        assert kernel.shared_memory <= GPUS[architecture].shared_memory
        # Hopper's tile for 512 channels spills some 560 bytes, and is still the fastest by 10%.
        is_timed = architecture == "sm_90" and kernel.name == "attend" and work in FLASH_WORK
        assert kernel.spilled <= (2 if is_timed else 1) * MOST_SPILLED, kernel.name
        assert not re.search(r"ld\.global\.b16", kernel.ptx), kernel.name
        assert "cp.async" in kernel.ptx or "KEYS" not in kernel.options, kernel.name
        assert bool(re.search(r"\b(atom|red)\.", kernel.ptx)) == (kernel.name == "scatter_listed")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", GPUS)
def test_fp8_pages_compile_with_or_without_the_type(architecture):
    kernel, _ = compile_batches(partial(decode_flash, stored=pages.FP8), architecture)
    assert ("e4m3" in kernel.ptx) == (architecture in ("sm_90", "sm_120"))
    assert kernel.spilled <= MOST_SPILLED


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "dtype", "channels"),
    [
        (train_flash, FP32, 512),
        (train_flash, BF16, 1024),
        (train_jagged, FP32, 256),
        (train_jagged, BF16, 512),
    ],
)
def test_the_widest_heads_fit_a_consumer_card_without_tf32(work, dtype, channels):
    for kernel in compile_batches(partial(work, dtype=dtype, channels=channels), "sm_86"):
        assert kernel.shared_memory <= 99 * 1024
        assert "tf32" not in kernel.ptx
