"""A cache that is held as tensors, on every backend."""

import pytest
import torch

import c128_inductor as c128
from c128_inductor._cache.tensor_batch import ContinuingBatch, KeepingBatch, NextTokens
from c128_inductor._cache.tensors import read_pages, write_pages
from tests.support.harness import (
    assert_layer_matches,
    offsets_of,
    random_tokens,
    run_layer,
    small_layer,
)
from tests.support.serving import HEAVY, SLIDING, SPARSE, Server, Stack

CHUNKS = [[300, 5, 0, 127], [140, 1, 9, 2], [3, 0, 130, 1]]  # of each sequence, in three steps
LENGTHS = [sum(x) for x in zip(*CHUNKS, strict=True)]


def in_chunks(layer, x, **options):
    """The layer's last result for the packed sequences `x`, from a step for each of the chunks."""
    starts = offsets_of(LENGTHS, x.device)[:-1]
    done, places, results, kept = torch.zeros_like(starts), [], [], None
    for chunk in CHUNKS:
        counts, width = starts.new_tensor(chunk), max(chunk)
        new = NextTokens(done, counts, width)
        if kept is None:
            whole = c128.Batch(new.offsets, new.rows, lengths=counts)
            batch = KeepingBatch(whole, new.offsets[:-1] + counts, max(LENGTHS), 0)
        else:
            batch = ContinuingBatch(new, kept, max(LENGTHS), 0)
        rows = ((starts + done)[:, None] + torch.arange(width, device=x.device)).flatten()
        y, is_token = layer(x[rows.clamp(max=len(x) - 1)], batch, **options), new._locate()[1]
        results.append((y[-1] if options else y)[is_token])
        places.append(rows[is_token])
        done, kept = done + counts, batch.kept
    return torch.cat(results)[torch.cat(places).argsort()]


@pytest.mark.parametrize("layer_type", [HEAVY, SPARSE, SLIDING])
def test_chunks_have_the_results_and_the_gradients_of_whole_sequences(target, layer_type):
    layer = small_layer(target, layer_type=layer_type, index_topk=128)
    x = random_tokens(sum(LENGTHS), target)
    assert_layer_matches(run_layer(layer, lambda x: in_chunks(layer, x), x), layer, LENGTHS, x)


@torch.no_grad()
def test_chunks_select_the_entries_that_whole_sequences_do(target):
    """A projection's last bits may depend on its row count, which can swap two close scores."""
    layer, x = small_layer(target, layer_type=SPARSE), random_tokens(sum(LENGTHS), target)
    _, expected = layer(x, offsets_of(LENGTHS, x.device), return_indices=True)
    assert (in_chunks(layer, x, return_indices=True) == expected).all(1).float().mean() > 0.9


def test_pages_become_tensors_and_pages_again_in_another_order(device):
    server = Server(Stack().to(device, torch.float64), max_sequences=3, max_tokens=900)
    server.feed({0: 300, 1: 0, 2: 7})
    tensors = read_pages(server.cache, 3).rolled_back(torch.tensor([8, 0, 7]))
    write_pages(tensors.selected(torch.tensor([1, 0, 0])), server.cache)
    server.tokens = {0: server.tokens[1], 1: server.tokens[0][:-8], 2: server.tokens[0][:-8]}
    with pytest.raises(ValueError, match="can roll back 0 tokens at most"):
        server.cache.rollback([1], [1])
    server.feed({0: 20, 1: 1, 2: 40})
