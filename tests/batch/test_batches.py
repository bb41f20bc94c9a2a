"""Batches of awkward shapes and contents, through both ops, in every form."""

from functools import partial

import pytest
import torch
from torch.nested import nested_tensor_from_jagged

import c128_inductor as c128
from tests.support.harness import (
    PER_TOKEN,
    assert_matches,
    assert_results_match,
    assert_same_bits,
    gradient_like,
    offsets_of,
    pick,
    pipeline,
    plain_pipeline,
    random_inputs,
    run,
)


def packed(lengths, device, dtype=torch.int64):
    return partial(pipeline, offsets=offsets_of(lengths, device, dtype))


def per_token(tensors, change):
    """Apply `change` to the inputs, gradients and results that have a row for each token."""
    names = (*PER_TOKEN, "out", "lse")
    return {name: change(x) if name in names else x for name, x in tensors.items()}


def poison(rows):
    return lambda x: x.index_fill(0, torch.tensor(rows, device=x.device), torch.nan)


def test_short_and_empty_sequences_give_no_entries(target):
    lengths = [0, 127, 0, 128]
    inputs = random_inputs(255, target.device, target.dtype)
    offsets = offsets_of(lengths, target.device)
    assert c128.entry_offsets(offsets, 128).tolist() == [0, 0, 0, 0, 1]
    assert_matches(packed(lengths, target.device), partial(plain_pipeline, lengths), inputs)


@pytest.mark.parametrize("rows", [0, 130])
@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_a_batch_without_tokens_gives_zeros(target, lengths, rows):
    inputs = random_inputs(rows, target.device, target.dtype)
    results = run(packed(lengths, target.device), inputs)
    expected = {"out": inputs["q"], "lse": inputs["q"][..., 0].float(), **inputs}
    assert_same_bits(results, {name: torch.zeros_like(expected[name]) for name in results})


@pytest.mark.parametrize("value", [3.0, torch.nan, torch.inf], ids=str)
@pytest.mark.parametrize("changed", [0, 1])
def test_a_sequence_does_not_notice_its_neighbours_data(target, changed, value):
    halves = (slice(0, 130), slice(130, 260))
    inputs = random_inputs(260, target.device, target.dtype)
    function = packed([130, 130], target.device)

    def spoil(x):
        x = x.clone()
        x[halves[changed]] = value
        return x

    before = run(function, inputs)
    after = run(function, per_token(inputs, spoil), lambda x: spoil(gradient_like(x)))
    for name in before.keys() - {"ape", "sink"}:
        assert_same_bits(after[name][halves[1 - changed]], before[name][halves[1 - changed]])


def test_a_kernels_forward_does_not_depend_on_the_rest_of_the_batch(fast_gpu):
    inputs = random_inputs(1000, fast_gpu, torch.bfloat16)
    among = packed([37, 260, 411, 292], fast_gpu)(**inputs)
    alone = packed([411], fast_gpu)(**per_token(inputs, lambda x: x[297:708]))
    assert_same_bits([x[297:708] for x in among], list(alone))


@pytest.mark.parametrize("token", [1, 127, 128, 255, 299])
def test_a_token_changes_no_earlier_output(target, token):
    inputs = random_inputs(300, target.device, target.dtype)
    function = packed([300], target.device)
    place = torch.tensor([token], device=target.device)
    before, _ = function(**inputs)
    after, _ = function(**per_token(inputs, lambda x: x.index_fill(0, place, 5.0)))
    assert_same_bits(after[:token], before[:token])
    assert not torch.equal(after[token], before[token])


def test_every_run_gives_the_same_bits(target):
    inputs = random_inputs(900, target.device, target.dtype)
    function = packed([700, 3, 197], target.device)
    assert_same_bits(run(function, inputs), run(function, inputs))


def test_padding_may_hold_nan_and_gives_zero(target):
    inputs = random_inputs(2048, target.device, torch.bfloat16)
    fill = poison(range(12, 2048))
    function = packed([6, 6], target.device)
    ours = run(function, per_token(inputs, fill), lambda x: fill(gradient_like(x)))
    assert_results_match(ours, partial(plain_pipeline, [6, 6]), inputs)
    assert not any(ours[name][12:].any() for name in ours.keys() - {"ape", "sink"})


def test_a_jagged_batch_with_holes_equals_the_same_sequences_packed(target):
    offsets, lengths = (torch.tensor(x, device=target.device) for x in ([0, 200, 400], [130, 5]))
    tokens = [*range(130), *range(200, 205)]
    holes = sorted(set(range(400)) - set(tokens))
    inputs = random_inputs(400, target.device, target.dtype)

    def jagged(**tensors):
        nest = partial(nested_tensor_from_jagged, offsets=offsets, lengths=lengths)
        out, lse = pipeline(**per_token(tensors, lambda x: nest(poison(holes)(x))))
        assert [len(sequence) for sequence in out.unbind()] == [130, 5]
        assert not out.values()[holes].any()
        return out.values()[tokens], lse.values()[tokens]

    def plain(**tensors):
        return plain_pipeline([130, 5], **per_token(tensors, lambda x: x[tokens]))

    assert_matches(jagged, plain, inputs)


def test_a_jagged_batch_equals_the_packed_one(target):
    lengths = [130, 0, 270]
    inputs = random_inputs(400, target.device, target.dtype)

    def nest(x):  # on offsets that are equal, but each its own tensor
        return nested_tensor_from_jagged(x, offsets_of(lengths, target.device))

    results = run(lambda **t: tuple(x.values() for x in pipeline(**per_token(t, nest))), inputs)
    assert_same_bits(results, run(packed(lengths, target.device), inputs))


def test_jagged_results_keep_their_dimension_and_their_known_lengths(target):
    offsets = offsets_of([130, 270], target.device)
    nest = partial(nested_tensor_from_jagged, offsets=offsets, min_seqlen=130, max_seqlen=270)
    inputs = per_token(random_inputs(400, target.device, target.dtype), nest)
    out, _ = pipeline(**inputs)
    entries = c128.compress(inputs["kv"], inputs["score"], inputs["ape"])
    assert out.shape == inputs["q"].shape
    assert (out._maybe_min_seqlen, out._maybe_max_seqlen) == (130, 270)
    assert (entries._maybe_min_seqlen, entries._maybe_max_seqlen) == (1, 2)
    assert [len(sequence) for sequence in entries.unbind()] == [1, 2]


@pytest.mark.parametrize("length", [5, 260])
def test_a_dense_batch_equals_the_formula(target, length):
    def dense(**tensors):
        tensors = per_token(tensors, lambda x: x.unflatten(0, (3, length)))
        assert c128.compress(**pick(tensors, "kv", "score", "ape")).shape[:2] == (3, length // 128)
        return tuple(x.flatten(0, 1) for x in pipeline(**tensors))

    inputs = random_inputs(3 * length, target.device, torch.bfloat16)
    assert_matches(dense, partial(plain_pipeline, [length] * 3), inputs)


def transposed(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def sliced(x):
    return x.repeat_interleave(2, 0)[::2]


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


@pytest.mark.parametrize("layout", [transposed, sliced, misaligned])
def test_strides_and_alignment_do_not_matter(target, layout):
    inputs = random_inputs(300, target.device, torch.bfloat16)
    ours = partial(pipeline, offsets=layout(offsets_of([170, 130], target.device)))
    results = run(
        ours, {k: layout(x) for k, x in inputs.items()}, lambda x: layout(gradient_like(x))
    )
    assert_results_match(results, partial(plain_pipeline, [170, 130]), inputs)


def test_an_expanded_gradient_equals_a_full_one(target):
    inputs = random_inputs(300, target.device, target.dtype)
    function = packed([170, 130], target.device)
    expanded = run(function, inputs, lambda x: x.new_ones(()).expand(x.shape))
    assert_same_bits(expanded, run(function, inputs, torch.ones_like))


def test_int32_offsets_and_a_batch_equal_int64_offsets(target):
    inputs = random_inputs(310, target.device, target.dtype)
    expected = run(packed([170, 130], target.device), inputs)
    narrow = offsets_of([170, 130], target.device, torch.int32)
    for offsets in narrow, c128.Batch(narrow, 310), c128.Batch(narrow, 310, ratios=[4]):
        assert_same_bits(run(partial(pipeline, offsets=offsets), inputs), expected)
