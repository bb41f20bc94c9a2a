"""However sequences pass through a cache, the results are those of the stateless layers."""

import contextlib
import copy
import itertools
from functools import partial

import pytest
import torch
from hypothesis import given, settings, stateful
from hypothesis import strategies as st

import c128_inductor as c128
from c128_inductor.kernels.common import pages
from c128_inductor.kernels.compressor.paged import planning
from tests.support.accuracy import assert_accurate
from tests.support.harness import (
    SMALL,
    assert_same_bits,
    deterministic,
    offsets_of,
    pick,
    pipeline,
    random_inputs,
)
from tests.support.serving import HEAVY, SLIDING, SPARSE, Server, Stack, failing, spoil, twin

REAL_RATIOS = {"sliding_window": 128, "compress_rates": {HEAVY: 128, SPARSE: 4}}
SLOTS, ROLLBACK = 4, 5


@pytest.fixture
def server(device):
    server = Server(Stack(**REAL_RATIOS).to(device, torch.float64))
    spoil(server.cache)
    return server


class Serving(stateful.RuleBasedStateMachine):
    counts = st.integers(0, 3) | st.integers(14, 20) | st.integers(60, 210)

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        model = Stack().to(device, torch.float64)
        self.server = Server(model, max_sequences=SLOTS, max_tokens=900, max_rollback=ROLLBACK)
        self.cache, self.tokens, self.longest = self.server.cache, self.server.tokens, {}
        self.indexer = model[1].compressor.indexer.scorer.weights_proj
        spoil(self.cache)

    def has_room(self, lengths):
        more = sum(n - len(self.tokens.get(slot, ())) for slot, n in lengths.items())
        return more <= self.cache.free_tokens

    def held(self):
        return st.sampled_from(sorted(self.tokens))

    @stateful.rule(
        counts=st.dictionaries(st.integers(0, SLOTS - 1), counts),
        padding=st.none() | st.just(SLOTS),
    )
    def extend(self, counts, padding):
        lengths = {slot: len(self.tokens.get(slot, ())) + n for slot, n in counts.items()}
        if not self.has_room(lengths):
            with pytest.raises(ValueError, match="the cache is full"):
                self.server.feed(counts)
            return
        self.server.feed(counts, pad_to=padding and sum(counts.values()) + padding)
        self.longest |= {slot: max(n, self.longest.get(slot, 0)) for slot, n in lengths.items()}

    @stateful.precondition(lambda self: self.tokens)
    @stateful.rule(data=st.data(), count=st.integers(0, ROLLBACK + 1) | st.none())
    def rollback(self, data, count):
        slot = data.draw(self.held())
        count = len(self.tokens[slot]) if count is None else count
        if count == len(self.tokens[slot]):
            self.longest[slot] = 0
        if len(self.tokens[slot]) - count < max(self.longest[slot] - ROLLBACK, 0):
            with pytest.raises(ValueError, match="can roll back"):
                self.server.rollback(slot, count)
        else:
            self.server.rollback(slot, count)

    @stateful.precondition(lambda self: len(self.tokens) > 1)
    @stateful.rule(data=st.data())
    def free(self, data):
        self.server.free(slot := data.draw(self.held()))
        del self.longest[slot]

    @stateful.precondition(lambda self: 0 < len(self.tokens) < SLOTS)
    @stateful.rule(data=st.data())
    def fork(self, data):
        self.copy(self.cache.fork, {min({*range(SLOTS)} - {*self.tokens}): data.draw(self.held())})

    @stateful.precondition(lambda self: len(self.tokens) > 1)
    @stateful.rule(data=st.data())
    def reorder(self, data):
        self.copy(self.cache.reorder, {slot: data.draw(self.held()) for slot in self.tokens})

    @stateful.rule(
        slot=st.integers(0, SLOTS - 1), count=counts.filter(bool), call=st.integers(0, 3)
    )
    def fail_a_step(self, slot, count, call):
        """The step stops inside one of the layers, or never begins."""
        start = len(self.tokens.get(slot, ()))
        if not self.has_room({slot: start + count + 1}):
            return
        batch, x = self.cache.extend([slot], [count]), self.server.draw({slot: count})
        if call < 3:
            with failing(self.server.model[call].q_b_proj if call != 1 else self.indexer):
                self.server.model(x, batch, cache=self.cache)
        self.longest[slot] = max(start + count, self.longest.get(slot, 0))
        if count <= ROLLBACK:
            self.server.rollback(slot, count)
        else:
            with pytest.raises(ValueError, match=f"slot {slot} had {start + count} tokens"):
                self.server.feed({slot: 1})
            self.server.free(slot)
            del self.longest[slot]
        with pytest.raises(ValueError, match="out of date"):
            self.server.model(x, batch, cache=self.cache)

    @stateful.rule(slot=st.integers(0, SLOTS - 1), count=counts.filter(bool))
    def run_a_step_twice(self, slot, count):
        if self.has_room({slot: (length := len(self.tokens.get(slot, ())) + count)}):
            batch, x = self.cache.extend([slot], [count]), self.server.draw({slot: count})
            self.server.check({slot: count}, self.server.model(x, batch, cache=self.cache))
            with pytest.raises(ValueError, match="has had this batch"):
                self.server.model(x + 1, batch, cache=self.cache)
            self.longest[slot] = max(length, self.longest.get(slot, 0))

    @stateful.rule()
    def save_and_load(self):
        self.cache.load_state_dict(copy.deepcopy(self.cache.state_dict()))

    def copy(self, method, sources):
        try:
            method([*sources.values()], [*sources])
        except ValueError as error:
            after = self.tokens | {slot: self.tokens[x] for slot, x in sources.items()}
            assert "the cache is full" in str(error) and sum(map(len, after.values())) > 900
            return
        for record in self.tokens, self.longest:
            record |= {slot: record[source] for slot, source in sources.items()}

    @stateful.invariant()
    def lengths_say_what_is_held(self):
        assert self.cache.lengths == {slot: len(x) for slot, x in self.tokens.items()}
        assert self.cache.free_tokens >= 900 - sum(self.cache.lengths.values())


def test_any_history_of_calls_equals_the_stateless_layers(device):
    limits = settings(max_examples=15, stateful_step_count=30)
    stateful.run_state_machine_as_test(lambda: Serving(device), settings=limits)


@pytest.mark.parametrize("cuts", [[129], [127, 2], [128, 1], [100, *[1] * 29]], ids=len)
def test_a_sequence_can_be_cut_anywhere(server, cuts):
    for count in cuts:
        server.feed({3: count})


def test_one_call_mixes_new_prompts_continued_ones_and_decodes(server):
    server.feed({0: 127, 5: 200, 2: 255})
    server.feed({5: 300, 0: 1, 7: 260, 1: 1, 2: 4, 4: 0})
    server.feed(dict.fromkeys([0, 1, 2, 4, 5, 7], 1))


def test_a_slot_used_again_has_no_trace_of_its_last_sequence(server):
    batch = server.cache.extend([0], [300])
    server.model(server.like.new_full((300, 8), torch.nan), batch, cache=server.cache)
    server.cache.free([0])
    for count in 1, 3, 130, 1:
        server.feed({0: count})


def test_rejected_drafts_leave_no_trace_at_a_groups_edge(device):
    cases = [*itertools.product(range(120, 129), range(7))]
    model = Stack(**REAL_RATIOS).to(device, torch.float64)
    server = Server(model, max_sequences=len(cases), max_rollback=6)
    server.feed({slot: prefix for slot, (prefix, _) in enumerate(cases)})
    server.feed(dict.fromkeys(server.tokens, 6))
    for slot, (_, accepted) in enumerate(cases):
        server.rollback(slot, 6 - accepted)
    server.feed(dict.fromkeys(server.tokens, 9))


def test_forks_share_their_settled_pages_and_then_part(device):
    server = Server(Stack().to(device, torch.float64), max_sequences=3, max_tokens=1400)
    server.feed({0: 386})
    server.cache.fork([0, 0], [1, 2])
    server.tokens |= dict.fromkeys([1, 2], server.tokens[0])
    server.rollback(1, 8)  # into the page before the last
    server.feed({0: 2, 1: 12, 2: 30})
    server.free(0)
    server.feed({0: 500})
    server.feed({1: 1, 2: 1})


def test_a_common_prefix_is_held_once():
    server = Server(Stack(**REAL_RATIOS).double(), max_sequences=4, max_tokens=1000)
    cache, small = server.cache, server.cache.extend([], [], pad_to=4)
    server.feed({0: 790})
    cache.fork([0, 0, 0], [1, 2, 3])
    server.tokens |= dict.fromkeys([1, 2, 3], server.tokens[0])
    assert cache.free_tokens == 1000 - 768 - 4 * 22
    with pytest.raises(ValueError, match="out is too small"):
        cache.extend(range(4), [1] * 4, out=small)
    server.feed(dict.fromkeys(range(4), 1), out=cache.extend([], [], pad_to=4))
    cache.load_state_dict(cache.state_dict())
    server.feed({1: 100, 2: 40})
    with pytest.raises(ValueError, match="the cache is full"):
        cache.extend([3], [1])
    for slot in range(3):
        server.free(slot)
    assert cache.free_tokens == 1000 - 791
    server.feed({3: 1}, out=small)


@given(st.lists(st.integers(0, 1500), min_size=5, max_size=5), st.permutations(range(4)))
def test_the_free_tokens_fit_however_they_are_divided(sizes, slots):
    with torch.device("meta"):
        cache = c128.Cache(Stack(compress_rates={HEAVY: 9, SPARSE: 2}), 4, 1500, 0)
    cache.extend([0], sizes[:1])
    for slot in 1, 2, 3:
        with contextlib.suppress(ValueError):
            cache.fork([0], [slot])
    free = cache.free_tokens
    for slot, size in zip(slots, [*sizes[1:4], free], strict=True):
        cache.extend([slot], [count := min(size // 3 if slot != slots[3] else size, free)])
        free -= count
    assert free == 0


@given(st.lists(st.tuples(st.integers(0, 300), Serving.counts), min_size=1, max_size=4))
def test_a_steps_compressor_plans_are_those_of_plan_prefill(sequences):
    cache, (starts, counts) = c128.Cache(Stack(**REAL_RATIOS)), zip(*sequences, strict=True)
    cache.extend(slots := range(len(counts)), starts)
    step, rings = cache.extend(slots, counts), cache._rings
    columns = [[*cache.lengths.values(), 0, 0], [*counts, 0, 0], [*slots, -1, -1]]
    for ratio, overlap in rings.overlaps.items():
        sizes = {"ring_size": rings.group_rows(ratio), "pad": rings.history(ratio)}
        expected = planning.prefill(
            *torch.tensor(columns), num_tokens=step.rows, ratio=ratio, overlap=overlap, **sizes
        )
        assert_same_bits(step._ratio_plan(ratio).plans[0], [*expected])


@pytest.mark.parametrize(
    ("fields", "rollback"),
    [
        (REAL_RATIOS, 8),
        ({}, 2),
        ({"layer_types": [HEAVY], "compress_rates": {HEAVY: 1}}, 0),
        ({"layer_types": [SLIDING]}, 2),
    ],
)
@given(st.lists(st.integers(0, 520), min_size=1, max_size=4), st.sampled_from([None, 6]))
def test_a_run_of_decodes_is_planned_as_each_is_alone(fields, rollback, starts, pad_to):
    cache = c128.Cache(Stack(**fields), 5, 3000, rollback)
    cache.extend(slots := [3, 0, 4, 1][: len(starts)], starts)
    for step in range(12):
        if step == 5:
            cache.reorder(slots[:1] * len(slots), slots)
        if step == 2:
            cache.free(slots[:1])
            cache.extend([2, slots[0]], [130, starts[0] + 2])
        if step == 8:
            cache.rollback(slots[-1:], [rollback])
        alone = twin(cache)
        ours, expected = (x.extend(slots, [1] * len(slots), pad_to=pad_to) for x in (cache, alone))
        assert_same_bits(ours._tensors(), expected._tensors())


def test_padding_rows_write_nothing(server):
    server.feed({0: 127, 1: 3})
    unpadded = twin(server.cache)
    x = server.draw({0: 1, 1: 1}, rows=8)
    y = server.model[0](x, server.cache.extend([0, 1], [1, 1], pad_to=8), cache=server.cache)
    server.model[0](x[:2], unpadded.extend([0, 1], [1, 1]), cache=unpadded)
    assert not y[2:].any()
    ours, theirs = (cache[server.model[0]] for cache in (server.cache, unpadded))
    for part in ours, theirs:
        part.window[0, 0] = part.key_counts[0] = part.group_counts[0] = 0  # no sequence's rows
    torch.testing.assert_close([*ours.buffers()], [*theirs.buffers()], equal_nan=True)


def test_a_prompt_over_the_paged_compressors_limit_works():
    model = Stack([HEAVY], compress_rates={HEAVY: 1000}).double()
    server = Server(model, max_tokens=70_000)
    server.feed({0: 30, 1: 66_001})
    server.feed({1: 1000})


def test_given_indices_leave_the_indexer_able_to_select_later(device):
    server = Server(Stack([SPARSE]).to(device, torch.float64))
    layer, x = server.model[0], server.draw({0: 40})
    indices = torch.zeros(40, 1, dtype=torch.int32, device=device)
    y = layer(x, server.cache.extend([0], [40]), cache=server.cache, indices=indices)
    torch.testing.assert_close(y, layer(x[None], indices=indices[None])[0])
    server.feed({0: 2})


def test_the_results_have_no_gradient_and_any_mode_can_follow_another(server):
    with torch.inference_mode():
        server = Server(server.model)
        server.feed({0: 20})
    x = server.draw({0: 1}).requires_grad_()
    assert not server.model[0](x, server.cache.extend([0], [1]), cache=server.cache).requires_grad
    assert not any(buffer.requires_grad for buffer in server.cache.buffers())


class OwnLayer(torch.nn.Module):
    """A user's layer, as far as a cache needs to know it."""

    cache_config = c128.nn.AttentionConfig(**SMALL)

    def __init__(self, like):
        super().__init__()
        self.weight = torch.nn.Parameter(like.new_zeros(1))


def in_pieces(function, inputs, cuts, dtype=None, others=0):
    """Calls `function` on each piece of a sequence, behind `others` tokens of another."""
    cache, results = c128.Cache(layer := OwnLayer(inputs["kv"]), dtype=dtype), []
    spoil(cache)
    for start, stop in itertools.pairwise([0, *itertools.accumulate(cuts)]):
        piece = {
            name: x if name in ("ape", "sink") else torch.cat([x[:others], x[start:stop]])
            for name, x in inputs.items()
        }
        batch = cache.extend([1, 0], [others, stop - start])
        results.append(function(**piece, offsets=batch, cache=cache[layer]))
    return results


def attend(q, kv, values, score, ape, sink, cos, sin, **cached):
    entries = c128.compress(values, score, ape, **cached)
    options = {"ratio": 128, "sink": sink, "q_norm_eps": 1e-6, "rope": (cos, sin)}
    return c128.compressed_attention(q, kv, entries, **options, **cached)


CUTS = [126, 1, 1, 1, 200, 5, 50, 16]


def test_the_functions_serve_a_users_own_layer(target):
    inputs = random_inputs(sum(CUTS), target.device, target.dtype)
    ours = torch.cat(in_pieces(attend, inputs, CUTS))
    whole = partial(pipeline, offsets=offsets_of([sum(CUTS)], target.device))
    with c128.use_backend("torch"):
        plain, exact = whole(**inputs), whole(**{name: x.double() for name, x in inputs.items()})
    assert_accurate({"out": ours}, {"out": plain[0]}, {"out": exact[0]})


def test_fp8_equals_the_stateless_functions_on_keys_quantised_alike(target):
    inputs = random_inputs(sum(CUTS), target.device, target.dtype)
    ours = torch.cat(in_pieces(attend, inputs, CUTS, pages.FP8))

    offsets = offsets_of([sum(CUTS)], target.device)
    entries = c128.compress(*pick(inputs, "values", "score", "ape").values(), offsets=offsets)
    pool = pages.empty(1, 128, pages.FP8, target.device)
    tensors = inputs["q"], pages.as_stored(pool, inputs["kv"]), pages.as_stored(pool, entries)
    options = {"ratio": 128, "q_norm_eps": 1e-6, "rope": (inputs["cos"], inputs["sin"])}
    whole = partial(c128.compressed_attention, offsets=offsets, sink=inputs["sink"], **options)
    with c128.use_backend("torch"):
        plain, exact = whole(*tensors), whole(*(x.double() for x in tensors))
    assert_accurate({"out": ours}, {"out": plain}, {"out": exact})


def test_the_entries_are_the_same_bits_however_a_sequence_is_cut(target):
    def closed(offsets, **call):
        return c128.compress(**call, offsets=offsets)[: c128.entry_offsets(offsets, 128)[-1]]

    inputs = pick(random_inputs(400, target.device, target.dtype), "kv", "score", "ape")
    whole = c128.compress(**inputs, offsets=offsets_of([400], target.device))[:3]
    for cuts in [400], [127, 2, 271], [128, 1, 271], [120, *[1] * 140, 140]:
        assert_same_bits(torch.cat(in_pieces(closed, inputs, cuts)), whole)


def test_a_decode_does_not_depend_on_the_batch_under_deterministic_algorithms(target):
    inputs = random_inputs(302, target.device, target.dtype)
    with deterministic():
        alone = in_pieces(attend, inputs, [300, 2])[-1]
        beside = in_pieces(attend, inputs, [300, 2], others=200)[-1]
    assert_same_bits(beside[200:], alone)


def test_a_million_tokens_of_a_flash_layer_take_under_12_mib():
    with torch.device("meta"):
        layer = c128.nn.CompressedAttention(c128.nn.AttentionConfig()).bfloat16()
        held = [c128.Cache(layer, count, 2**20).buffers() for count in (1, 64)]
    one, many = (sum(x.nbytes for x in buffers) for buffers in held)
    assert one < 12 * 2**20
    assert many - one < 63 * 2**20  # rings and a spare page: no slot has room for the longest


@pytest.mark.parametrize("pages", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layer_type", [HEAVY, SPARSE, SLIDING])
def test_a_layer_under_autocast_decodes_as_it_trains(device, layer_type, pages):
    """No backend is forced: on Hopper, Triton serves the ops that read fp32 pages."""
    model = Stack([layer_type], **SMALL | REAL_RATIOS | {"index_topk": 64}).to(device)
    server, results = Server(model, dtype=pages), []
    with torch.autocast(device, torch.bfloat16):
        for count in 125, 1, 4:
            batch = server.cache.extend([0], [count])
            results.append(model(server.draw({0: count}), batch, cache=server.cache))
        plain = server.stateless({0: 130})
    with c128.use_backend("torch"):
        exact = model.double()(server.tokens[0].double(), offsets_of([130], device))
    assert_accurate({"y": torch.cat(results)}, {"y": plain}, {"y": exact})
