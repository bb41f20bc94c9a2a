"""Each layout on real processes equals one process. Every rank computes that for itself."""

import copy
import itertools
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import c128_inductor as c128
from benchmarks.context import as_rank
from c128_inductor._batch import collectives as _collectives
from tests.support.harness import SMALL, offsets_of
from tests.support.ranks import Ranks
from tests.support.serving import HEAVY, SLIDING, SPARSE, Server, Stack

SIZES = {
    "num_attention_heads": 4,
    "o_groups": 4,
    "sliding_window": 128,
    "compress_rates": {HEAVY: 128, SPARSE: 4},
    "train_indexer": True,
}

# The lengths of a batch, and where its rows are cut for 4 ranks. 2 ranks take the middle cut.
CUTS = {
    "a document that spans every rank, cut inside groups": ([700], [150, 301, 510]),
    "cuts at the edges of documents and of groups": ([130, 0, 300, 140], [130, 386, 430]),
    "slices shorter than the window": ([3, 420], [250, 253, 290]),
    "a slice with no rows, and one of padding alone": ([270, 5], [0, 133, 275]),
    "no entries at all": ([2, 3, 1], [1, 3, 4]),
}
PADDING = 6


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request, tmp_path_factory):
    ranks = Ranks(request.param, tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.stop()


class Model(Stack):
    """Each token's output, beside the indexers' losses."""

    def __init__(self, layer_types=(HEAVY, SPARSE, SLIDING)):
        super().__init__(layer_types, **SIZES)
        self.types = layer_types
        self.double()

    def forward(self, x, batch):
        losses = x.new_zeros(x.shape[0])
        for layer, layer_type in zip(self, self.types, strict=True):
            if layer_type == SPARSE:
                y, loss = layer(x, batch, return_indexer_loss=True)
                x, losses = x + y, losses + loss
            else:
                x = x + layer(x, batch)
        return torch.cat([x, losses.unsqueeze(1)], dim=1)


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def gradients(model, times=1):
    return [whole(parameter.grad) * times for parameter in model.parameters()]


def step(forward, x, offsets):
    """The outputs and the input's gradient. Parameters add theirs up."""
    x = x.clone().requires_grad_()
    y = forward(x, offsets)
    y.float().sin().sum().backward()
    return torch.cat([y.detach(), x.grad], dim=1)


def draw(lengths):
    return torch.randn(sum(lengths) + PADDING, 8, dtype=torch.float64), offsets_of(lengths, "cpu")


def own_rows(cuts, mesh):
    cuts = [0, *(cuts if mesh.size() == 4 else cuts[1:2] if mesh.size() == 2 else []), None]
    return slice(*cuts[mesh.get_local_rank() :][:2])


def check_layout(data, context, heads, wrapper, backend, cases, layer_types):
    """Each rank of the data dimension takes another of `cases`, so lengths differ among them."""
    mesh = mesh_of(data=data, context=context, heads=heads)
    forward = ours = copy.deepcopy(single := Model(layer_types))
    if heads > 1:
        c128.distributed.tensor_parallel(ours, mesh["heads"])
    if context > 1:
        c128.distributed.context_parallel(ours, mesh["context"])
    counter = CompileCounterWithBackend(backend) if backend else None
    for index, layer in enumerate(ours):
        if "checkpoint" in wrapper:
            ours[index] = layer = checkpoint_wrapper(layer)
        if backend:
            layer.compile(backend=counter, fullgraph=True)
    if "fsdp" in wrapper:
        replicas = mesh["data", "context"]._flatten()
        for module in *ours, ours:
            fully_shard(module, mesh=replicas)
    elif "ddp" in wrapper:
        dist._DEFAULT_FIRST_BUCKET_BYTES = 4000  # so that Dynamo splits the graph, as at full size
        forward = DistributedDataParallel(ours, bucket_cap_mb=0.004)

    for first in range(len(cases)):
        chosen = [CUTS[cases[(first + rank) % len(cases)]] for rank in range(data)]
        batches = [draw(lengths) for lengths, _ in chosen]
        expected = [step(single, *batch) for batch in batches]
        rank = mesh["data"].get_local_rank()
        (x, offsets), rows = batches[rank], own_rows(chosen[rank][1], mesh["context"])
        torch.testing.assert_close(step(forward, x[rows], offsets), expected[rank][rows])
        torch.testing.assert_close(gradients(ours, data * context), gradients(single))
    assert not backend or counter.frame_count


LAYOUTS = {  # the ranks for data, context and heads, of which one may take the rest; and wrappers
    "ddp": (-1, 1, 1, "ddp"),
    "fsdp": (-1, 1, 1, "fsdp checkpoint"),
    "heads": (1, 1, -1, ""),
    "context": (1, -1, 1, "ddp"),
    "data x context": (2, 2, 1, "fsdp checkpoint"),
    "data x heads": (2, 1, 2, "fsdp"),
    "context x heads": (1, 2, 2, "fsdp checkpoint"),
}


def run_layout(ranks, name, *arguments):
    *sizes, wrapper = LAYOUTS[name]
    if -1 not in sizes and ranks.count != 4:
        pytest.skip("needs 4 ranks")
    sizes = [ranks.count if size == -1 else size for size in sizes]
    ranks.run(check_layout, *sizes, wrapper, *arguments)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_outputs_and_gradients_equal_one_process(ranks, layout):
    run_layout(ranks, layout, None, [*CUTS], (HEAVY, SPARSE, SLIDING))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_compiled_outputs_and_gradients_equal_one_process(ranks, layout):
    """Each rank's second batch has other sizes, and so a graph with dynamic ones."""
    run_layout(ranks, layout, "aot_eager", [*CUTS][:2], (SPARSE,))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", ["heads", "context"])
def test_the_collectives_are_in_the_layers_graph(ranks, layout, backend):
    if ranks.count > 2:
        pytest.skip("each rank compiles for itself")
    run_layout(
        ranks, layout, backend, [*CUTS][:1], (HEAVY,) if backend == "aot_eager" else (SPARSE,)
    )


def check_mixed_precision():
    with torch.device("meta"):
        model = Model().float()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in *model, model:
        fully_shard(module, mesh=mesh_of(data=dist.get_world_size()), mp_policy=policy)
    for module in model.to_empty(device="cpu").modules():
        getattr(module, "reset_parameters", lambda: None)()

    single = Model().bfloat16()
    single.load_state_dict({name: whole(x) for name, x in model.state_dict().items()})
    batches = [draw([100 * rank + 20, 5]) for rank in range(dist.get_world_size())]
    expected, total = [], [torch.zeros(x.shape) for x in single.parameters()]
    for x, offsets in batches:
        single.zero_grad()
        expected.append(step(single, x.bfloat16(), offsets))
        total = [sum_ + grad for sum_, grad in zip(total, gradients(single), strict=True)]
    x, offsets = batches[dist.get_rank()]
    torch.testing.assert_close(step(model, x.bfloat16(), offsets), expected[dist.get_rank()])
    torch.testing.assert_close(gradients(model, len(batches)), total)


def test_a_model_made_on_the_meta_device_trains_in_mixed_precision(ranks):
    ranks.run(check_mixed_precision)


def check_patched_model(wrapper):
    from tests.support.hf_models import assert_close, documents, packed, patched, tiny_model

    single = tiny_model().train()
    for name, parameter in single.named_parameters():
        parameter.requires_grad_("indexer" not in name)
    forward = ours = patched(single)
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    if wrapper == "ddp":
        forward = DistributedDataParallel(ours)
    else:
        for module in *ours.model.layers, ours:
            fully_shard(module, mesh=mesh_of(data=dist.get_world_size()))

    batches = [documents([200 * rank + 20, 5]) for rank in range(dist.get_world_size())]
    for text in itertools.chain(*batches):
        single(text[None], use_cache=False).logits.sin().mean(2).sum().backward()
    forward(**packed(batches[dist.get_rank()])).logits.sin().mean(2).sum().backward()
    for x, y in zip(ours.parameters(), single.parameters(), strict=True):
        if x.requires_grad:
            assert_close(whole(x.grad) * len(batches), y.grad)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_patched_transformers_model_trains_on_other_lengths_on_each_rank(ranks, wrapper):
    pytest.importorskip("transformers")
    if ranks.count > 2:
        pytest.skip("each rank would import transformers")
    ranks.run(check_patched_model, wrapper)


def check_compiled_patched_model(wrapper):
    from tests.support.hf_models import documents, packed, patched, tiny_model

    ours, count = patched(tiny_model(layer_types=[HEAVY]).train()), dist.get_world_size()
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    forward, single = ours, copy.deepcopy(ours)
    if wrapper == "ddp":
        forward = torch.compile(DistributedDataParallel(ours), backend="aot_eager")
    else:
        policy, mesh = MixedPrecisionPolicy(torch.bfloat16, torch.float32), mesh_of(data=count)
        single.bfloat16()
        for layer in ours.model.layers:
            layer.compile(backend="aot_eager")
            fully_shard(layer, mesh=mesh, mp_policy=policy)
        fully_shard(ours, mesh=mesh, mp_policy=policy)

    def train(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(**batch).logits
        logits.float().sin().mean(2).sum().backward()

    batches = [packed(documents([200 * rank + 20, 5])) for rank in range(count)]
    for batch in batches:
        train(single, batch)
    train(forward, batches[dist.get_rank()])
    for x, y in zip(ours.parameters(), single.parameters(), strict=True):
        error = (whole(x.grad) * count - y.grad).norm()
        assert error <= torch.finfo(torch.bfloat16).eps * y.grad.norm()


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_patched_model_trains_compiled_and_in_mixed_precision(ranks, wrapper):
    pytest.importorskip("transformers")
    if ranks.count > 2:
        pytest.skip("each rank compiles for itself")
    ranks.run(check_compiled_patched_model, wrapper)


def check_cache():
    single = Stack(**SIZES).double()
    mesh = mesh_of(heads=dist.get_world_size())
    server = Server(c128.distributed.tensor_parallel(copy.deepcopy(single), mesh))
    server.model, server.like = single, torch.empty(0, dtype=torch.float64)
    for counts in {0: 127, 1: 300}, {0: 1, 1: 1}, {0: 30, 1: 3}:
        server.feed(counts)
    with torch.inference_mode():
        server.feed({0: 1})


def test_the_cache_works_with_split_heads(ranks):
    ranks.run(check_cache)


def check_checkpoints(folder):
    count, single = dist.get_world_size(), Model()

    def laid_out(model, heads):
        mesh = mesh_of(data=count // heads, heads=heads)
        if heads > 1:
            c128.distributed.tensor_parallel(model, mesh["heads"])
        return model if heads == count else fully_shard(model, mesh=mesh["data"])

    model = laid_out(copy.deepcopy(single), count)
    for number, following in enumerate([laid_out(Model(), 1), laid_out(Model(), 2), Model()]):
        checkpoint.save(model.state_dict(), checkpoint_id=folder / str(number))
        checkpoint.load(following.state_dict(), checkpoint_id=folder / str(number))
        model = following
    torch.testing.assert_close(model.state_dict(), single.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_loads_under_another_layout(ranks, tmp_path):
    ranks.run(check_checkpoints, tmp_path)


def check_exchanges():
    mesh, rows = mesh_of(context=dist.get_world_size()), 1024
    layer = Model([HEAVY])[0]
    x, offsets = torch.randn(rows, 8, dtype=torch.float64), torch.tensor([0, rows * mesh.size()])
    with (
        mock.patch.object(_collectives, "gather_rows", wraps=_collectives.gather_rows) as gather,
        mock.patch.object(torch.ops.c128, "read_size", side_effect=AssertionError("a host read")),
    ):
        batch = c128.distributed.Slice(offsets, rows, mesh, max_rows=rows)
        layer(x, batch)
    sent = [tuple(call.args[0].shape) for call in gather.call_args_list]
    assert sent == [(1,), (127, 16), (rows // 128 + 2, 8), (127, 8)]
    first = rows * mesh.get_local_rank()
    assert c128.positions(batch).tolist() == [*range(first, first + rows)]
    assert c128.entry_offsets(batch, 128).tolist() == [0, 8 * mesh.size()]


def test_a_rank_sends_only_its_last_rows_and_its_entries(ranks):
    ranks.run(check_exchanges)


def check_jagged_attention(backend, cases):
    mesh = mesh_of(context=dist.get_world_size())

    def attend(x, offsets, **options):
        q, k, v = x.unflatten(1, (4, 2)).split([2, 1, 1], dim=1)
        return c128.jagged_attention(q, k, v, offsets=offsets, **options).flatten(1)

    def sliced(x, offsets, **options):
        return attend(x, c128.distributed.Slice(offsets, x.shape[0], mesh), **options)

    forward = torch.compile(sliced, backend=backend, fullgraph=True) if backend else sliced
    masks = [{"causal": True}] + ([] if backend else [{}, {"causal": True, "window": 40}])
    for case, options in itertools.product(cases, masks):
        (x, offsets), rows = draw(CUTS[case][0]), own_rows(CUTS[case][1], mesh)
        x[-PADDING:] = torch.nan
        expected = step(partial(attend, **options), x, offsets)[rows]
        torch.testing.assert_close(step(partial(forward, **options), x[rows], offsets), expected)


def check_sparse_attention():
    mesh = mesh_of(context=dist.get_world_size())

    def attend(x, offsets):
        q, kv = x.unflatten(1, (2, 4)).split(1, dim=1)
        indices = c128.positions(offsets, len(x))[:, None] + torch.tensor([30, 0, -50])
        return c128.sparse_attention(q, kv[:, 0], indices, offsets=offsets).repeat(1, 1, 2)[:, 0]

    def sliced(x, offsets):
        return attend(x, c128.distributed.Slice(offsets, x.shape[0], mesh))

    for lengths, cuts, *_ in CUTS.values():
        (x, offsets), rows = draw(lengths), own_rows(cuts, mesh)
        torch.testing.assert_close(step(sliced, x[rows], offsets), step(attend, x, offsets)[rows])


@pytest.mark.slow
def test_sparse_attention_on_slices_equals_one_process(ranks):
    ranks.run(check_sparse_attention)


def test_jagged_attention_on_slices_equals_one_process(ranks):
    ranks.run(check_jagged_attention, None, [*CUTS])
    if ranks.count == 2:
        ranks.run(check_jagged_attention, "aot_eager", [*CUTS][:1])


def check_endless_window():
    mesh, layer = mesh_of(context=dist.get_world_size()), Stack([SLIDING], sliding_window=2**32)
    (x, offsets), rows = draw([3, 20]), own_rows([5, 9, 14], mesh)
    expected = step(layer.double(), x, offsets)[rows]
    c128.distributed.context_parallel(layer, mesh)
    torch.testing.assert_close(step(layer, x[rows], offsets), expected)


def test_a_window_longer_than_the_batch_fetches_no_more_than_the_batch(ranks):
    ranks.run(check_endless_window)


def check_nested_tensors_under_compiled_ddp():
    """Dynamo's splitting of a graph at DDP's buckets fails for any model of NestedTensors."""
    sizes = SMALL | {"hidden_size": 1024, "q_lora_rank": 256}  # several buckets of the default size
    ours = c128.nn.CompressedAttention(c128.nn.AttentionConfig(**sizes)).double()
    single, count = copy.deepcopy(ours), dist.get_world_size()
    with torch._dynamo.config.patch(optimize_ddp=False):
        compiled = torch.compile(DistributedDataParallel(ours), backend="aot_eager")
        for lengths in [5, 131], [9, 2, 140]:
            x = torch.randn(count, sum(lengths), 1024, dtype=torch.float64)
            offsets = offsets_of(lengths, "cpu")
            for rows in x:
                single(rows, offsets).sin().sum().backward()
            nested = torch.nested.nested_tensor_from_jagged(x[dist.get_rank()].clone(), offsets)
            compiled(nested).values().sin().sum().backward()
            torch.testing.assert_close(gradients(ours, count), gradients(single))


@pytest.mark.slow
def test_compiled_ddp_takes_nested_tensors_with_optimize_ddp_off(ranks):
    if ranks.count > 2:
        pytest.skip("each rank compiles for itself")
    ranks.run(check_nested_tensors_under_compiled_ddp)


def check_errors():
    mesh, count = mesh_of(ranks=dist.get_world_size()), dist.get_world_size()
    split, Slice = c128.distributed.tensor_parallel, c128.distributed.Slice
    with pytest.raises(
        ValueError, match=rf"6 heads and the 3 output groups.*\[1, 3\].*got {count}"
    ):
        split(Stack(num_attention_heads=6, o_groups=3), mesh)
    with pytest.raises(ValueError, match="sharded already"):
        split(split(Model(), mesh), mesh)
    cut = c128.distributed.context_parallel
    for first, second in (split, cut), (cut, split):
        with pytest.raises(ValueError, match=r"both meshes hold the ranks \[0, 1"):
            second(first(Model(), mesh), mesh)
    with pytest.raises(ValueError, match="mesh must have one dimension"):
        split(Model(), mesh_of(a=1, b=count))
    with pytest.raises(TypeError, match="must be or hold a CompressedAttention, got Linear"):
        split(torch.nn.Linear(1, 1), mesh)
    with pytest.raises(TypeError, match="under context parallelism x must be packed"):
        cut(Stack(), mesh)[0](torch.randn(1, 5, 8))
    with pytest.raises(ValueError, match="offsets must end within all the rows"):
        Slice(torch.tensor([0, 5 * count + 1]), 5, mesh)
    with pytest.raises(ValueError, match="max_rows must be at least every rank's rows"):
        Slice(torch.tensor([0, 5]), 5 + dist.get_rank(), mesh, max_rows=5)
    with pytest.raises(ValueError, match=r"max_rows must be at most \d+ on this mesh"):
        Slice(torch.tensor([0, 5]), 5, mesh, max_rows=2**30)
    q, offsets = torch.ones(5, 1, 4), torch.tensor([0, 5])
    for pair in itertools.permutations([offsets, Slice(offsets, 5, mesh)]):
        with pytest.raises(ValueError, match="kv_offsets must be None with a Slice"):
            c128.jagged_attention(q, q, q, offsets=pair[0], kv_offsets=pair[1])


def test_every_rank_gets_the_error(ranks):
    ranks.run(check_errors)


def test_a_middle_ranks_share_compiles_for_a_gpu(gpu):
    """The fake process group sends nothing: each rank's rows are copies of this one's."""
    layer = c128.nn.CompressedAttention(c128.nn.AttentionConfig(**SMALL)).to(gpu, torch.float64)
    x, offsets = torch.randn(150, 64, device=gpu, dtype=torch.float64), offsets_of([20, 2000], gpu)

    def share(x):
        return layer(x, c128.distributed.Slice(offsets, 150, mesh, max_rows=150))

    with as_rank(3) as mesh, torch.no_grad(), c128.use_backend("torch"):
        compiled = torch.compile(share, fullgraph=True)(x)
        torch.testing.assert_close(compiled, share(x), rtol=1e-4, atol=1e-4)  # the angles are fp32
