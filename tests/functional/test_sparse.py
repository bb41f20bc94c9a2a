"""Overlapping groups, and attention to listed entries."""

import contextlib
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nested import nested_tensor_from_jagged

import c128_inductor as c128
from tests.support import reference
from tests.support.harness import (
    assert_matches,
    assert_same_bits,
    deterministic,
    offsets_of,
    random_indices,
    random_inputs,
    run,
)

RATIO = 4
OPTIONS = {"ratio": RATIO, "window": 16, "q_norm_eps": 1e-6}


def inputs_for(rows, device, dtype, **sizes):
    inputs = random_inputs(rows, device, dtype, ratio=RATIO, **sizes)
    for name in "values", "score", "ape":
        inputs[name] = torch.cat([inputs[name], torch.randn_like(inputs[name])], dim=1)
    return inputs


def sparse(offsets, indices, q, kv, values, score, ape, sink, cos, sin):
    entries = c128.compress(values, score, ape, offsets=offsets, overlap=True)
    options = {"sink": sink, "rope": (cos, sin), "indices": indices, "return_lse": True}
    return c128.compressed_attention(q, kv, entries, offsets=offsets, **options, **OPTIONS)


def plain(lengths, indices, q, kv, values, score, ape, sink, cos, sin):
    entries = reference.compress(lengths, values, score, ape, overlap=True)
    return reference.attention(lengths, q, kv, entries, sink, cos, sin, indices, **OPTIONS)


@given(lengths=st.lists(st.integers(0, 70), max_size=4), padding=st.integers(0, 3))
def test_any_lengths_match_the_formula(target, lengths, padding):
    torch.manual_seed(0)
    lengths = [*lengths, 90]  # enough tokens for the two errors to be comparable
    device, rows = target.device, sum(lengths) + padding
    indices = random_indices(rows, 6, device)
    ours = partial(sparse, offsets_of(lengths, device), indices)
    inputs = inputs_for(rows, device, torch.bfloat16)
    assert_matches(ours, partial(plain, lengths, indices), inputs)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
@pytest.mark.parametrize(("heads", "channels"), [(64, 512), (24, 128), (128, 128)])
def test_long_lists_with_gaps_match_the_formula(target, heads, channels, mode):
    device, lengths = target.device, [5, 0, 60] if target.device == "cpu" else [5, 0, 900, 130]
    rows = sum(lengths) + 2
    indices = random_indices(rows, 150, device, most=200).long()
    indices[::3] = indices[::3].sort(descending=True).values
    indices[1::5] = -1
    ours = partial(sparse, offsets_of(lengths, device), indices)
    inputs = inputs_for(rows, device, torch.bfloat16, heads=heads, channels=channels)
    with mode():
        assert_matches(ours, partial(plain, lengths, indices), inputs)


def test_gradcheck_passes(device):
    inputs = inputs_for(19, device, torch.float64, heads=2, channels=2, pairs=1)
    rope = {name: inputs.pop(name) for name in ("cos", "sin")}
    indices = random_indices(19, 2, device, most=3)
    function = partial(sparse, offsets_of([13, 0, 5], device), indices, **rope)
    with c128.use_backend("torch"):
        assert torch.autograd.gradcheck(function, [x.requires_grad_() for x in inputs.values()])


def test_the_three_forms_agree(target):
    device = target.device
    offsets, indices = offsets_of([30, 30], device), random_indices(60, 3, device)
    inputs = inputs_for(60, device, target.dtype)

    def through(wrap):
        per_token = {name: wrap(x) for name, x in inputs.items() if name not in ("ape", "sink")}
        return sparse(None, wrap(indices), **inputs | per_token)[0]

    expected = sparse(offsets, indices, **inputs)[0]
    assert_same_bits(through(lambda x: nested_tensor_from_jagged(x, offsets)).values(), expected)
    assert_same_bits(through(lambda x: x.unflatten(0, (2, 30))).flatten(0, 1), expected)


def test_a_nan_stays_in_its_sequence_and_out_of_the_padding(target):
    device = target.device
    function = partial(sparse, offsets_of([21, 22], device), random_indices(50, 4, device))
    inputs = inputs_for(50, device, target.dtype)
    with deterministic():
        clean = run(function, inputs)
        for name in "q", "kv", "values", "score":
            inputs[name][:21] = inputs[name][43:] = torch.nan
        spoiled = run(function, inputs)
    for name in "out", "lse", "q", "kv", "values", "score":
        assert_same_bits(spoiled[name][21:], clean[name][21:])
        assert not spoiled[name][43:].any(), name


def test_the_backward_gives_the_same_bits_under_deterministic_algorithms(target):
    device = target.device
    function = partial(sparse, offsets_of([600], device), random_indices(600, 16, device))
    inputs = inputs_for(600, device, target.dtype)
    with deterministic():
        assert_same_bits(run(function, inputs), run(function, inputs))


def test_inductor_trains_it_in_one_graph(target):
    device, lengths = target.device, [3, 41]
    indices = random_indices(46, 4, device)
    ours = partial(torch.compile(sparse, fullgraph=True), offsets_of(lengths, device), indices)
    inputs = inputs_for(46, device, target.dtype)
    assert_matches(ours, partial(plain, lengths, indices), inputs)


def test_inductors_loops_pool_overlapping_groups():
    def pool(values, score, ape):
        return c128.compress(values, score, ape, offsets=offsets, overlap=True)

    offsets, inputs = offsets_of([9, 0, 14], "cpu"), inputs_for(25, "cpu", torch.float32)
    inputs = {name: inputs[name] for name in ("values", "score", "ape")}
    assert c128.explain(pool, **inputs).calls[-1].backend == "inductor"
    assert_matches(
        torch.compile(pool, fullgraph=True),
        lambda values, score, ape: reference.compress([9, 0, 14], values, score, ape, True),
        inputs,
    )


def test_bad_arguments_are_named():
    q, kv, odd = torch.randn(1, 8, 2, 4), torch.randn(1, 8, 4), torch.randn(1, 8, 3)
    indices = torch.zeros(1, 8, 2, dtype=torch.int32)
    with pytest.raises(ValueError, match="kv must have an even width for overlap, got 3"):
        c128.compress(odd, odd, odd[0, :4], overlap=True)
    with pytest.raises(ValueError, match="entries must be given with indices"):
        c128.compressed_attention(q, kv, indices=indices)
    with pytest.raises(TypeError, match=r"indices must have dtype torch\.int32 or torch\.int64"):
        c128.compressed_attention(q, kv, kv, ratio=4, indices=indices.float())
    with pytest.raises(ValueError, match=r"indices must have shape \[1, 8, K\]"):
        c128.compressed_attention(q, kv, kv, ratio=4, indices=indices[:, :7])
