"""NestedTensors, from each of PyTorch's constructors and in each of its modes of running."""

import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nested import nested_tensor_from_jagged
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import c128_inductor as c128
from c128_inductor.kernels.attention.compressed import torch as attention
from tests.support import reference
from tests.support.harness import (
    assert_layer_matches,
    assert_matches,
    assert_same_bits,
    offsets_of,
    pick,
    random_inputs,
    random_tokens,
    run,
    run_layer,
    small_layer,
    spy,
)

ops = torch.ops.c128
traced = partial(torch.compile, fullgraph=True, backend="aot_eager")
eager_and_compiled = pytest.mark.parametrize(
    "mode", [lambda function: function, traced], ids=["eager", "compiled"]
)


def through_ops(q, kv, ape, offsets=None):
    entries = ops.compress(kv, kv.detach(), ape, offsets)
    return q + ops.compressed_attention(q, kv, entries, offsets, 128)[0]


def through_functions(q, kv, ape, offsets=None):
    entries = c128.compress(kv, kv.detach(), ape, offsets=offsets)
    return q + c128.compressed_attention(q, kv, entries, offsets=offsets, ratio=128)


def inputs_for(lengths, target):
    return pick(random_inputs(sum(lengths), target.device, target.dtype), "q", "kv", "ape")


def nested(function, offsets, **known_lengths):
    """`function` of NestedTensors, as a function of their values."""
    nest = partial(nested_tensor_from_jagged, offsets=offsets, **known_lengths)
    return lambda q, kv, ape: function(nest(q), nest(kv), ape).values()


def checkpointed(*saved):
    contexts = partial(create_selective_checkpoint_contexts, list(saved))
    selective = {"context_fn": contexts} if saved else {}
    return lambda *inputs: checkpoint(through_ops, *inputs, use_reentrant=False, **selective)


def autocast(q, kv, ape):
    with torch.autocast(ape.device.type, torch.bfloat16):
        return through_ops(q, kv, ape)


@eager_and_compiled
@pytest.mark.parametrize(
    "function",
    [through_ops, autocast, checkpointed(), checkpointed(ops.attention_forward.default)],
    ids=["plain", "autocast", "checkpoint", "selective"],
)
def test_the_ops_train_on_nested_tensors(target, function, mode):
    offsets, inputs = offsets_of([3, 130], target.device), inputs_for([3, 130], target)
    expected = run(partial(through_functions, offsets=offsets), inputs)
    assert_same_bits(run(nested(mode(function), offsets), inputs), expected)


@eager_and_compiled
def test_the_ops_take_nested_tensors_in_inference_mode(target, mode):
    with torch.inference_mode():
        offsets, inputs = offsets_of([3, 130], target.device), inputs_for([3, 130], target)
        out = nested(mode(through_ops), offsets)(**inputs)
    assert_same_bits(out, through_functions(**inputs, offsets=offsets))


@pytest.mark.parametrize(("saved", "calls"), [("attention_forward", 1), ("compress_forward", 2)])
def test_selective_checkpointing_can_keep_attentions_result(saved, calls):
    inputs = pick(random_inputs(133, "cpu", torch.float32), "q", "kv", "ape")
    function = nested(checkpointed(getattr(ops, saved).default), offsets_of([3, 130], "cpu"))
    with spy(attention, "forward") as launcher:
        run(function, inputs)
    assert launcher.call_count == calls


def test_equal_but_separate_offsets_are_accepted_in_a_graph(target):
    inputs = inputs_for([128, 130], target)
    offsets = offsets_of([128, 130], target.device)

    def separately(q, kv, ape):
        q, kv = (nested_tensor_from_jagged(x, offsets.clone()) for x in (q, kv))
        return traced(through_functions)(q, kv, ape).values()

    expected = run(partial(through_functions, offsets=offsets), inputs)
    assert_same_bits(run(separately, inputs), expected)


def test_entries_train_across_two_graphs(target):
    offsets, inputs = offsets_of([3, 260], target.device), inputs_for([3, 260], target)

    def in_two_graphs(q, kv, ape):
        entries = traced(c128.compress)(kv, kv.detach(), ape)
        return q + traced(c128.compressed_attention)(q, kv, entries, ratio=128)

    expected = run(partial(through_functions, offsets=offsets), inputs)
    assert_same_bits(run(nested(in_two_graphs, offsets), inputs), expected)


@pytest.mark.parametrize("function", [through_functions, through_ops])
def test_any_known_lengths_pass_through_one_graph_without_fullgraph(target, function):
    compiler = CompileCounterWithBackend("aot_eager")

    @torch.compile(dynamic=True, backend=compiler)
    def both(q, kv, ape):
        return function(q, kv, ape), c128.compress(kv, kv, ape)

    for lengths in [256, 300], [700, 260, 390], [2, 255], [5, 9]:
        offsets, (q, kv, ape) = (
            offsets_of(lengths, target.device),
            inputs_for(lengths, target).values(),
        )
        known = {"min_seqlen": min(lengths), "max_seqlen": max(lengths)}
        nest = partial(nested_tensor_from_jagged, offsets=offsets, **known)
        out, entries = both(nest(q), nest(kv), ape)
        assert_same_bits(out.values(), through_functions(q, kv, ape, offsets))
        assert out.shape == nest(q).shape
        assert [out._maybe_min_seqlen, out._maybe_max_seqlen] == [*known.values()]
        assert entries._maybe_min_seqlen == min(lengths) // 128
        assert entries._maybe_max_seqlen == max(lengths) // 128
    assert compiler.frame_count == 1


def test_the_longest_length_of_a_list_is_not_baked_in(target):
    layer = small_layer(target).requires_grad_(False)
    compiled = traced(layer)
    for lengths in [128, 128], [1, 255], [700, 3, 90]:
        x = random_tokens(sum(lengths), target)
        y = compiled(torch.nested.nested_tensor(list(x.split(lengths)), layout=torch.jagged))
        assert_same_bits(y.values(), layer(x, offsets_of(lengths, target.device)))
        assert y.to_padded_tensor(0).shape[1] == max(lengths)


def test_unknown_lengths_are_not_read_from_the_device():
    """A meta tensor has no values, so any read raises."""
    x = nested_tensor_from_jagged(
        torch.empty(133, 8, 128, device="meta"), offsets_of([3, 130], "meta")
    )
    out = c128.compressed_attention(x, x.sum(2))
    assert (out.shape, out._maybe_min_seqlen, out._maybe_max_seqlen) == (x.shape, None, None)


@eager_and_compiled
def test_entries_can_be_unbound_pickled_and_padded(target, mode):
    lengths = [128, 5, 256]
    _, kv, ape = inputs_for(lengths, target).values()
    x = torch.nested.nested_tensor(list(kv.split(lengths)), layout=torch.jagged)
    entries = pickle.loads(pickle.dumps(mode(c128.compress)(x, x, ape)))
    expected = c128.compress(kv, kv, ape, offsets=x.offsets())[:3].split([1, 0, 2])
    assert entries.shape[1] != x.shape[1]
    assert_same_bits(entries.unbind(), expected)
    assert_same_bits(entries.to_padded_tensor(0), pad_sequence(expected, batch_first=True))


@pytest.mark.parametrize(
    "mode",
    [lambda function: function, traced, pytest.param(torch.compile, marks=pytest.mark.slow)],
    ids=["eager", "aot_eager", "inductor"],
)
@pytest.mark.parametrize("lengths", [[128, 256], [5, 9]], ids=str)
def test_the_norm_trains_on_entries_made_in_the_graph(device, mode, lengths):
    offsets = offsets_of(lengths, device)
    norm = c128.nn.RMSNorm(128, eps=1e-6, device=device, dtype=torch.float64)
    inputs = pick(random_inputs(sum(lengths), device, torch.float64), "q", "kv", "ape")

    @mode
    def model(q, kv, ape, weight):
        entries = torch.func.functional_call(norm, {"weight": weight}, c128.compress(kv, kv, ape))
        return c128.compressed_attention(q, kv, 2 * entries, ratio=128)

    def ours(q, kv, ape, weight):
        return nested(partial(model, weight=weight), offsets)(q, kv, ape)

    def plain(q, kv, ape, weight):
        entries = F.rms_norm(reference.compress(lengths, kv, kv, ape), [128], weight, 1e-6)
        return reference.attention(lengths, q, kv, 2 * entries, ratio=128, window=128)[0]

    with c128.use_backend("torch"):
        assert_matches(ours, plain, inputs | {"weight": torch.randn_like(norm.weight)})


def from_a_list(padded, lengths):
    sequences = [sequence[:length] for sequence, length in zip(padded, lengths, strict=True)]
    return torch.nested.as_nested_tensor(sequences, layout=torch.jagged)


def from_values(padded, lengths):
    values = from_a_list(padded, lengths).values()
    return nested_tensor_from_jagged(values, offsets_of(lengths, padded.device, torch.int32))


def from_dense(padded, lengths):
    return torch.nested.as_nested_tensor(padded, layout=torch.jagged)


def narrowed(padded, lengths):
    return torch.nested.narrow(
        padded, 1, 0, padded.new_tensor(lengths, dtype=torch.int64), torch.jagged
    )


@eager_and_compiled
@pytest.mark.parametrize("build", [from_a_list, from_values, from_dense, narrowed])
def test_each_constructors_batch_gives_results_that_can_be_padded(target, build, mode):
    lengths = [140, 140] if build is from_dense else [130, 5]
    layer = small_layer(target).requires_grad_(False)
    x, offsets = random_tokens(sum(lengths), target), offsets_of(lengths, target.device)
    ape = torch.randn(128, 128, device=target.device)
    q = torch.randn(sum(lengths), 8, 128, device=target.device, dtype=target.dtype)

    def model(x, q, kv, offsets=None):
        entries = c128.compress(kv, kv, ape, offsets=offsets)
        out = c128.compressed_attention(q, kv, entries, offsets=offsets, ratio=128)
        return out, layer(x, offsets)

    def padded(rows, filling):
        longest = rows.new_empty(140, *rows.shape[1:])
        return pad_sequence([*rows.split(lengths), longest], True, filling)[:-1]

    results = mode(model)(*(build(padded(rows, torch.nan), lengths) for rows in (x, q, q[:, 0])))
    for y, expected in zip(results, model(x, q, q[:, 0], offsets), strict=True):
        assert_same_bits(y.unbind(), expected.split(lengths))
        # PyTorch does not pad a NestedTensor with holes, whose values are the padded batch already.
        shape = (2, 140, *y.shape[2:])
        dense = y.values().view(shape) if build is narrowed else y.to_padded_tensor(0, shape)
        assert_same_bits(dense, padded(expected, 0))


def test_a_nested_tensor_built_in_the_graph_trains_the_layer(target):
    layer, lengths = small_layer(target), [6, 5, 3, 6]
    x, offsets = random_tokens(20, target), offsets_of(lengths, target.device)
    model = traced(lambda x: layer(nested_tensor_from_jagged(x, offsets)).values())
    assert_layer_matches(run_layer(layer, model, x), layer, lengths, x)


def test_a_nan_in_a_hole_does_not_reach_the_norms_weight():
    norm, x = c128.nn.RMSNorm(4), torch.randn(2, 3, 4)
    expected = torch.autograd.grad(norm(x[:, :2]).sum(), norm.weight)
    x[:, 2] = torch.nan
    y = norm(torch.nested.narrow(x, 1, 0, torch.tensor([2, 2]), layout=torch.jagged))
    torch.testing.assert_close(torch.autograd.grad(y.values().sum(), norm.weight), expected)
