"""The sparse layer's indices and its indexer. `test_transformers.py` judges its results."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.export import Dim
from torch.nested import nested_tensor_from_jagged

import c128_inductor as c128
from c128_inductor._functional import indexer as _indexer
from tests.support.harness import (
    assert_layer_matches,
    assert_same_bits,
    offsets_of,
    random_tokens,
    run_layer,
    small_layer,
)
from tests.support.serving import SPARSE, Stack

ALL = {"return_indices": True, "return_indexer_loss": True}


def test_given_indices_take_the_place_of_the_indexers(target):
    layer, x = small_layer(target, layer_type=SPARSE), random_tokens(200, target)
    offsets = offsets_of([130, 70], target.device)
    y, indices = layer(x, offsets, return_indices=True)
    for parameter in layer.compressor.indexer.parameters():
        torch.nn.init.normal_(parameter)
    assert not torch.equal(layer(x, offsets), y)
    assert_same_bits(layer(x, offsets, indices=indices.long()), y)


def test_every_result_has_the_form_of_the_input(target):
    layer, x = small_layer(target, layer_type=SPARSE), random_tokens(120, target)
    offsets = offsets_of([60, 60], target.device)
    expected = layer(x, offsets, **ALL)
    jagged = layer(nested := nested_tensor_from_jagged(x, offsets), **ALL)
    assert_same_bits([result.values() for result in jagged], list(expected))
    assert_same_bits(layer(nested, indices=jagged[1]).values(), expected[0])
    assert_same_bits([x.flatten(0, 1) for x in layer(x.view(2, 60, -1), **ALL)], list(expected))


def test_only_its_loss_trains_the_indexer_which_is_otherwise_frozen(target):
    def trained(module):
        return {name for name, parameter in module.named_parameters() if parameter.requires_grad}

    layer = small_layer(target, layer_type=SPARSE, train_indexer=True)
    indexer = {name for name in trained(layer) if "indexer" in name}
    assert trained(small_layer(target, layer_type=SPARSE)) == trained(layer) - indexer

    y, loss = layer(random_tokens(99, target)[None], return_indexer_loss=True)
    for result, expected in (y, trained(layer) - indexer), (loss, indexer):
        layer.zero_grad()
        result.sum().backward()
        assert {name for name, x in layer.named_parameters() if x.grad is not None} == expected


def test_training_the_indexer_raises_its_overlap_with_the_best_entries(device):
    """The best are those to which attention gives the most weight, when it may see them all."""
    layer = Stack([SPARSE], index_topk=4, train_indexer=True).to(device)[0]
    every_entry = torch.arange(32, device=device).expand(8, 64, -1)

    def overlap():
        x = torch.randn(8, 64, 8, generator=torch.Generator().manual_seed(1)).to(device)
        with mock.patch.object(_indexer, "divergence", wraps=_indexer.divergence) as divergence:
            layer(x, indices=every_entry, return_indexer_loss=True)
        best = divergence.call_args.args[0].view(8, 64, -1)[:, 32:].topk(4).indices
        chosen = layer(x, return_indices=True)[1][:, 32:]
        return (chosen[..., None] == best[..., None, :]).any(-1).float().mean()

    before = overlap()
    optimizer = torch.optim.Adam(layer.compressor.indexer.parameters(), 2e-2)
    for _ in range(150):
        optimizer.zero_grad()
        x = torch.randn(8, 64, 8, device=device)
        layer(x, return_indexer_loss=True)[1].mean().backward()
        optimizer.step()
    assert before < 0.25  # chance is about 0.17
    assert overlap() > 1.5 * before


@pytest.mark.slow
def test_inductor_trains_it_on_new_lengths_in_one_graph(target):
    layer = small_layer(target, layer_type=SPARSE, index_topk=64)  # so that no rounding picks
    compiled = torch.compile(layer, fullgraph=True)
    for stance, lengths in ("default", [130, 70]), ("fail_on_recompile", [250]):
        x, offsets = random_tokens(sum(lengths), target), offsets_of(lengths, target.device)

        def forward(x, offsets=offsets):
            c128.mark_ragged(x, offsets)
            return compiled(x, offsets)

        with torch.compiler.set_stance(stance):
            ours = run_layer(layer, forward, x)
        assert_layer_matches(ours, layer, lengths, x)


@pytest.mark.parametrize("strict", [pytest.param(True, marks=pytest.mark.slow), False])
def test_it_exports_and_decomposes_with_its_indices_and_loss(device, strict):
    layer = Stack([SPARSE]).to(device, torch.float64)[0]
    draw = partial(torch.randn, device=device, dtype=torch.float64)
    sizes = {"x": {0: Dim.DYNAMIC}, "offsets": {0: Dim.DYNAMIC}} | dict.fromkeys(ALL)
    example = draw(50, 8), offsets_of([20, 30], device)
    program = torch.export.export(layer, example, ALL, dynamic_shapes=sizes, strict=strict)
    plain = program.run_decompositions(c128.decompositions())
    assert "c128" not in plain.graph_module.code
    for lengths in [3], [1, 90, 7]:
        inputs = draw(sum(lengths), 8), offsets_of(lengths, device)
        for exported in program, plain:
            torch.testing.assert_close(exported.module()(*inputs, **ALL), layer(*inputs, **ALL))


def test_another_type_of_layer_has_no_indices():
    with pytest.raises(ValueError, match="only a sparse layer has indices, and this is heavily"):
        Stack()[0](torch.randn(1, 5, 8), return_indices=True)
