"""A cache's errors, which lose nothing, and its saved state."""

import copy
import io

import pytest
import torch

import c128_inductor as c128
from tests.support.harness import assert_same_bits
from tests.support.serving import SLIDING, Server, Stack

LIMITS = {"max_sequences": 3, "max_tokens": 300, "max_rollback": 4}


@pytest.fixture
def server(device):
    server = Server(Stack().to(device, torch.float64), **LIMITS)
    server.feed({0: 200, 1: 3})
    return server


def same_state(cache, other):
    ours, theirs = cache.state_dict(), other.state_dict()
    assert ours.pop("_extra_state") == theirs.pop("_extra_state")
    assert_same_bits(ours, theirs)


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("extend", ([1, 2], [1, 97]), ValueError, "full: it holds 203 of max_tokens=300, and 98"),
        ("extend", ([0, 3], [1, 1]), ValueError, r"a slot must be in 0\.\.2, .* got 3"),
        ("extend", ([0, -1], [1, 1]), ValueError, r"a slot must be in 0\.\.2, .* got -1"),
        ("extend", ([1, 1], [1, 1]), ValueError, "slots must not repeat, got slot 1 2 times"),
        ("extend", ([0, 1], [1]), ValueError, "counts must have 2 items, one a slot, got 1"),
        ("extend", ([0, 1], [1, -1]), ValueError, "counts must not be negative, got -1"),
        ("extend", ([0], [1.5]), TypeError, r"counts must be a list of ints, got \[1\.5\]"),
        ("extend", (0, 1), TypeError, "slots must be a list of ints, got 0"),
        ("rollback", ([1, 0], [1, 5]), ValueError, "slot 0 can roll back 4 tokens at most, got 5"),
        ("rollback", ([0, 1], [1, 4]), ValueError, "slot 1 can roll back 3 tokens at most, got 4"),
        ("rollback", ([0, 2], [1, 1]), ValueError, "slot 2 holds no sequence"),
        ("free", ([0, 2],), ValueError, "slot 2 holds no sequence"),
        ("free", ([0, 0],), ValueError, "slots must not repeat"),
        ("fork", ([1, 1], [2, 0]), ValueError, "slot 0 holds a sequence: free it first"),
        ("fork", ([1, 1], [2]), ValueError, "sources must have 1 items"),
        ("reorder", ([1, 2],), ValueError, "slot 2 holds no sequence"),
    ],
)
def test_a_refused_call_leaves_the_cache_as_it_was(server, method, arguments, error, message):
    before = copy.deepcopy(server.cache)
    with pytest.raises(error, match=message):
        getattr(server.cache, method)(*arguments)
    same_state(server.cache, before)
    server.feed({0: 1, 1: 20})


def test_a_batch_that_does_not_fit_its_padding_is_refused(server):
    cache, fixed = server.cache, server.cache.extend([], [], pad_to=20)
    with pytest.raises(ValueError, match="padded to 2 rows cannot hold 3 tokens of 2 sequences"):
        cache.extend([0, 1], [2, 1], pad_to=2)
    with pytest.raises(ValueError, match="counts must be at most 16 beside out, got 17"):
        cache.extend([0], [17], out=fixed)
    with pytest.raises(ValueError, match="out must be a batch of short sequences, padded"):
        cache.extend([0], [1], out=cache.extend([], []))
    with pytest.raises(TypeError, match="out must be a batch that this cache's extend returned"):
        cache.extend([0], [1], out=c128.Cache(server.model).extend([], [], pad_to=20))
    assert cache.lengths == {0: 200, 1: 3}


def test_a_freed_sequence_returns_its_room(server):
    for _ in range(3):
        server.free(0)
        server.feed({0: 297})


def test_a_call_that_raised_can_be_made_again_with_the_same_batch(server):
    batch, x = server.cache.extend([0, 1], [2, 30]), server.draw({0: 2, 1: 30})
    with pytest.raises(ValueError, match=r"x must have shape \[32, 8\]"):
        server.model(x[1:], batch, cache=server.cache)
    server.check({0: 2, 1: 30}, server.model(x, batch, cache=server.cache))


def test_a_batch_that_is_stale_or_another_caches_is_refused(server):
    other, x = copy.deepcopy(server.cache), server.draw({0: 1})
    batch = server.cache.extend([0], [1])
    with pytest.raises(ValueError, match="a batch of this cache, got one of another"):
        server.model(x, batch, cache=other)
    server.check({0: 1}, server.model(x, batch, cache=server.cache))
    for layer in server.model:
        with pytest.raises(ValueError, match="this layer has had this batch"):
            layer(x + 1, batch, cache=server.cache)
    server.feed({0: 1})


def test_a_cache_and_its_batch_come_together(server):
    layer, cache, x = server.model[1], server.cache, server.draw({2: 2})
    batch = cache.extend([2], [2])
    with pytest.raises(ValueError, match="cache must be given with a batch from"):
        layer(x, batch)
    with pytest.raises(TypeError, match="offsets must be the batch that Cache"):
        layer(x, batch.offsets, cache=cache)
    with pytest.raises(ValueError, match="must be a batch of this cache"):
        layer(x, batch, cache=c128.Cache(server.model))
    with pytest.raises(ValueError, match="this CompressedAttention is not a layer of the cache"):
        copy.deepcopy(layer)(x, batch, cache=cache)
    with pytest.raises(ValueError, match="return_indexer_loss must be False with a cache"):
        layer(x, batch, cache=cache, return_indexer_loss=True)
    with pytest.raises(ValueError, match="the indexer's loss takes no batch of a cache"):
        c128.indexer_loss(*[x] * 7, ratio=2, offsets=batch)
    heads = x.unsqueeze(1)
    for given in {"offsets": batch}, {"offsets": batch.offsets, "kv_offsets": batch}:
        with pytest.raises(ValueError, match="jagged_attention takes no batch of a cache"):
            c128.jagged_attention(heads, heads, heads, causal=True, **given)
    with pytest.raises(TypeError, match="indices must have dtype"):
        layer(x, batch, cache=cache, indices=x)
    with pytest.raises(TypeError, match=r"cache must be one layer's, cache\[layer\], got Cache"):
        c128.compress(x, x, x, offsets=batch, cache=cache)
    with pytest.raises(ValueError, match="this cache was made for ratio=3, got 2"):
        c128.compress(x, x, x, offsets=batch, cache=cache[server.model[0]])
    server.check({2: 2}, server.model(x, batch, cache=cache))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: c128.Cache(torch.nn.Linear(1, 1)), ValueError, "must hold a CompressedAttention"),
        (lambda: c128.Cache(Stack(), max_sequences=0), ValueError, "max_sequences must be at le"),
        (lambda: c128.Cache(Stack(), dtype=torch.int8), TypeError, "dtype must be .* torch.int8"),
        (lambda: c128.Cache(Stack(), dtype=torch.float8_e4m3fn), ValueError, "head_dim .* got 8"),
    ],
)
def test_a_cache_that_cannot_be_made_says_why(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_saved_cache_carries_on_in_a_new_one(server):
    server.cache.fork([1], [2])
    server.tokens[2], file = server.tokens[1], io.BytesIO()
    torch.save(server.cache.state_dict(), file)
    server.cache = c128.Cache(server.model, **LIMITS)
    server.cache.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    server.rollback(0, 4)
    server.feed({0: 1, 1: 40, 2: 40})


def test_a_saved_cache_of_other_sizes_or_a_later_format_is_refused(server):
    before, state = copy.deepcopy(server.cache), c128.Cache(server.model, **LIMITS).state_dict()
    with pytest.raises(ValueError, match="its max_sequences is 8, not 3"):
        server.cache.load_state_dict(c128.Cache(server.model).state_dict())
    state["_extra_state"]["format"] = 3
    with pytest.raises(ValueError, match="reads caches of format 1 or 2, got 3"):
        server.cache.load_state_dict(state)
    same_state(server.cache, before)


def with_pages(edit):
    return lambda state: edit(state["_extra_state"]["sequences"][0][2][2])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.pop("layers.1.indexer.groups"), r"lacks layers\.1\.indexer\.groups"),
        (lambda x: x.pop("_extra_state"), "lacks _extra_state"),
        (lambda x: x.update(other=torch.zeros(1)), "has an unknown other"),
        (
            lambda x: x.update({"layers.2.window": torch.zeros(1)}),
            r"window must be .*, got .*\[1\]",
        ),
        (lambda x: x["_extra_state"].pop("sequences"), "must hold the dict 'sequences'"),
        (lambda x: x.pop("layers.0.key_counts"), r"lacks layers\.0\.key_counts"),
        (lambda x: x["_extra_state"]["sequences"].update({3: []}), r"be in 0\.\.2, got 3"),
        (lambda x: x["_extra_state"]["sequences"][0].__setitem__(1, 0), "roll back to 0"),
        (with_pages(lambda x: x.__setitem__(0, -1)), r"page numbers in 1\.\.5, got -1"),
        (with_pages(lambda x: x.__setitem__(0, x[1])), "a page that is used twice"),
        (with_pages(list.pop), "a list of 2 pages at ratio 2"),
    ],
)
def test_a_saved_cache_that_is_not_whole_is_refused_before_anything_loads(server, spoil, message):
    state = copy.deepcopy(server.cache.state_dict())
    server.feed({0: 9})
    before = copy.deepcopy(server.cache)
    spoil(state)
    with pytest.raises(ValueError, match=message):
        server.cache.load_state_dict(state, strict=False)
    same_state(server.cache, before)


def test_a_batch_that_cannot_be_planned_is_not_counted(server, monkeypatch):
    def run_out(*_):
        raise MemoryError

    before = copy.deepcopy(server.cache)
    with pytest.raises(ValueError, match="pad_to must be at most"):
        server.cache.extend([0], [1], pad_to=2**40)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("c128_inductor._cache.planner.Planner.step", run_out)
        server.cache.extend([0, 2], [60, 1])
    same_state(server.cache, before)
    server.feed({0: 60, 2: 1})


@pytest.mark.parametrize("embedding", [None, torch.float16, torch.float32], ids=str)
def test_the_pages_of_a_quantised_layer_have_the_dtype_of_its_activations(embedding):
    layer = Stack([SLIDING])[0]
    for linear in (x for x in layer.modules() if isinstance(x, torch.nn.Linear)):
        linear.weight = torch.nn.Parameter(linear.weight.to(torch.float8_e4m3fn), False)
    others = [torch.nn.Embedding(4, 8, dtype=embedding)] if embedding else []
    cache = c128.Cache(torch.nn.Sequential(*others, layer))
    assert cache[layer].window.dtype == (embedding or torch.bfloat16)


def test_copies_that_do_not_fit_are_refused(server):
    server.feed({0: 90})
    before = copy.deepcopy(server.cache)
    with pytest.raises(ValueError, match="the cache is full: it holds 293 of max_tokens=300"):
        server.cache.fork([0], [2])
    with pytest.raises(ValueError, match="the cache is full"):
        server.cache.reorder([0, 0])
    same_state(server.cache, before)
