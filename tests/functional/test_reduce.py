"""`sequence_reduce`."""

import io
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.nested import nested_tensor_from_jagged

import c128_inductor as c128
from benchmarks.context import as_rank
from tests.support.harness import (
    SMALL,
    LargestTensor,
    assert_matches,
    assert_same_bits,
    offsets_of,
    run,
)

PLAIN = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.amax(0),
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
}
LENGTHS = [0, 1, 64, 0, 65, 200, 3, 0]
BATCHES = [[5, 70, 0, 2], [9, 3], [130], [1], [0, 0]]

each_reduction = pytest.mark.parametrize("how", PLAIN)


def plain(how, lengths, x):
    parts = x[: sum(lengths)].split(lengths)
    return torch.stack([PLAIN[how](part) if len(part) else part.sum(0) for part in parts])


def packed(how, lengths, x):
    return c128.sequence_reduce(x, how, offsets=offsets_of(lengths, x.device))


class Pooler(torch.nn.Module):
    def forward(self, x, offsets=None):
        return torch.cat([c128.sequence_reduce(x, how, offsets=offsets) for how in PLAIN], dim=1)


def assert_pools(function, lengths, device, prepare=lambda x, offsets: None):
    """`function(x, offsets)` has the results and the gradient of a `Pooler`."""

    def ours(x):
        offsets = offsets_of(lengths, device)
        prepare(x, offsets)
        return function(x, offsets)

    inputs = {"x": torch.randn(sum(lengths), 6, device=device, dtype=torch.float64)}
    assert_matches(ours, lambda x: torch.cat([plain(how, lengths, x) for how in PLAIN], 1), inputs)


@each_reduction
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(), (24,), (3, 8)], ids=str)
def test_it_equals_each_sequence_alone_and_ignores_padding(device, how, dtype, shape):
    x = torch.randn(sum(LENGTHS) + 70, *shape, device=device, dtype=dtype)
    x[sum(LENGTHS) :] = torch.nan
    assert_matches(partial(packed, how, LENGTHS), partial(plain, how, LENGTHS), {"x": x})


@each_reduction
def test_the_forms_agree(device, how):
    inputs, offsets = {"x": torch.randn(210, 4, device=device)}, offsets_of([70] * 3, device)
    expected = run(partial(packed, how, [70] * 3), inputs)
    for form in (
        lambda x: c128.sequence_reduce(x.view(3, 70, 4), how),
        lambda x: c128.sequence_reduce(nested_tensor_from_jagged(x, offsets), how),
        lambda x: c128.sequence_reduce(x, how, offsets=c128.Batch(offsets.int(), 210)),
    ):
        assert_same_bits(run(form, inputs), expected)


@each_reduction
def test_the_holes_of_a_nested_tensor_are_ignored(device, how):
    offsets, lengths = torch.tensor([2, 100, 110, 200], device=device), [3, 0, 70]
    rows = torch.cat([torch.arange(2, 5), torch.arange(110, 180)])
    x = torch.full((200, 4), torch.nan, device=device, dtype=torch.float64)
    x[rows] = torch.randn_like(x[rows])

    def ours(x):
        nested = nested_tensor_from_jagged(x, offsets, offsets.new_tensor(lengths))
        return c128.sequence_reduce(nested, how)

    assert_matches(ours, lambda x: plain(how, lengths, x[rows]), {"x": x})


@each_reduction
@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_a_batch_without_tokens_gives_zeros(device, how, lengths):
    results = run(partial(packed, how, lengths), {"x": torch.randn(0, 4, device=device)})
    assert_same_bits(results["out"], torch.zeros(len(lengths), 4, device=device))
    assert results["x"].shape == (0, 4)


@each_reduction
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_stays_in_its_sequence(device, how, value):
    x = torch.randn(9, 4, device=device)
    x[3:5, 0], x[3, 1] = value, value
    ours, theirs = (run(partial(f, how, [3, 2, 3]), {"x": x}) for f in (packed, plain))
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_ties_share_the_gradient_of_the_maximum_and_padding_takes_no_share(device):
    x = torch.tensor([0, 0, -1, -2, -2, -torch.inf, -torch.inf, 5], device=device)
    x.requires_grad_()
    packed("max", [3, 2, 2], x).backward(x.new_tensor([1, -1, 4]))
    assert x.grad.tolist() == [0.5, 0.5, 0, -0.5, -0.5, 2, 2, 0]


def test_sums_are_fp32(device):
    x = torch.full((5000, 2), 100, device=device, dtype=torch.float16)
    assert packed("mean", [5000], x).tolist() == [[100, 100]]


def test_a_sequence_has_the_same_sum_in_any_batch(device):
    x = torch.randn(1037, 16, device=device)
    assert_same_bits(packed("sum", [30, 7, 1000], x)[2], packed("sum", [1000], x[37:])[0])


@each_reduction
def test_memory_is_linear_in_many_short_sequences(how):
    x = torch.randn(2000, 8)
    with LargestTensor() as largest:
        run(partial(packed, how, [2] * 1000), {"x": x})
    assert largest.elements <= 2 * x.numel()


def test_the_host_does_not_wait(gpu):
    x, offsets = torch.randn(300, 8, device=gpu, requires_grad=True), offsets_of([37, 263], gpu)
    Pooler()(x, offsets)  # this builds the planner
    torch.cuda.set_sync_debug_mode("error")
    try:
        Pooler()(x, offsets).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.any()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_every_marked_batch(device, backend, request):
    if (device, backend) == ("cuda", "inductor") and torch.__version__ < "2.16":
        reason = "Inductor cannot size a two-dimensional grid for the last batch, which has no rows"
        request.applymarker(pytest.mark.xfail(raises=ZeroDivisionError, reason=reason))
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(Pooler(), fullgraph=True, backend=counter)
    for lengths in BATCHES:
        assert_pools(compiled, lengths, device, c128.mark_ragged)
        assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("form", ["packed", "jagged", "dense"])
def test_each_form_compiles_with_dynamic_shapes(device, form):
    compiled = torch.compile(Pooler(), fullgraph=True, dynamic=True)
    forms = {
        "packed": compiled,
        "jagged": lambda x, offsets: compiled(nested_tensor_from_jagged(x, offsets)),
        "dense": lambda x, offsets: compiled(x.view(len(offsets) - 1, -1, 6)),
    }
    for lengths in [[70] * 3, [9] * 2, [130]] if form == "dense" else BATCHES[:3]:
        assert_pools(forms[form], lengths, device)


def test_it_breaks_no_graph_without_fullgraph():
    counter = CompileCounterWithBackend("eager")
    assert_pools(torch.compile(Pooler(), dynamic=True, backend=counter), BATCHES[0], "cpu")
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_exported_program_serves_every_batch(device, strict):
    example = torch.randn(20, 6, device=device, dtype=torch.float64), offsets_of([5, 7, 8], device)
    sizes = {0: Dim("rows")}, {0: Dim("offsets", min=2)}
    file = io.BytesIO()
    program = torch.export.export(Pooler(), example, dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    decomposed = program.run_decompositions(c128.decompositions()).module()
    for lengths in BATCHES:
        assert_pools(loaded, lengths, device)
        assert_pools(decomposed, lengths, device)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"how": "min"}, ValueError, "how must be one of sum, mean, max, first, last, got 'min'"),
        ({"how": torch.sum}, TypeError, "how must be a str"),
        ({"x": torch.ones(4, 2).long()}, TypeError, "x must have dtype"),
        ({"x": torch.ones(())}, ValueError, r"x must have shape \[N\]"),
        ({"x": torch.ones(4), "offsets": None}, ValueError, "a packed batch needs offsets"),
        ({"offsets": torch.tensor([0, 5])}, ValueError, "offsets must end within"),
        ({"offsets": c128.Batch(torch.tensor([0, 3]), 3)}, ValueError, r"shape \[3, \*\]"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"x": torch.ones(4, 2), "how": "sum", "offsets": torch.tensor([0, 4])}
    with pytest.raises(error, match=message):
        c128.sequence_reduce(**arguments | change)


def test_a_cached_batch_is_refused_and_its_offsets_give_the_new_tokens():
    cache = c128.Cache(c128.nn.CompressedAttention(c128.nn.AttentionConfig(**SMALL)))
    batch, x = cache.extend([0, 1], [3, 2]), torch.randn(5, 4)
    with pytest.raises(ValueError, match="sequence_reduce takes no batch of a cache"):
        c128.sequence_reduce(x, "last", offsets=batch)
    assert_same_bits(c128.sequence_reduce(x, "last", offsets=batch.offsets), x[[2, 4]])


def test_a_slice_is_refused():
    with as_rank(1) as mesh:
        x = torch.ones(4, 2, device=mesh.device_type)
        batch = c128.distributed.Slice(offsets_of([8], x.device), 4, mesh, max_rows=4)
        with pytest.raises(ValueError, match="sequence_reduce takes no Slice"):
            c128.sequence_reduce(x, "sum", offsets=batch)
