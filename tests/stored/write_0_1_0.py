"""Wrote the files in `0.1.0/`, and is kept as their record. They are never written again.

It ran in a checkout of that release (d37e97c), with this folder copied into its `tests/`, on the
oldest supported stack (torch 2.11, transformers 5.17): `python -m tests.stored.write_0_1_0`.
transformers cannot read the pickles of its other releases, so a second run with torch 2.16 and
transformers 5.27 added a patched model for those.
"""

import copy
import functools
import gzip
import io
from pathlib import Path

import torch
import transformers
from torch.export import Dim

import c128_inductor as c128
from tests.stored.modules import SelfAttention

FOLDER = Path(__file__).with_name("0.1.0")
HEAVY, SPARSE = "heavily_compressed_attention", "compressed_sparse_attention"
LAYER_TYPES = [HEAVY, SPARSE, "sliding_attention"]
SIZES = {
    "hidden_size": 8,
    "num_attention_heads": 2,
    "head_dim": 8,
    "q_lora_rank": 8,
    "o_groups": 2,
    "o_lora_rank": 4,
    "partial_rotary_factor": 0.5,
    "sliding_window": 6,
    "compress_rates": {HEAVY: 3, SPARSE: 2},
    "index_n_heads": 16,
    "index_head_dim": 8,
    "index_topk": 4,
}
ROWS, OFFSETS = 24, torch.tensor([0, 5, 5, 22])


def save(name, contents):
    torch.save(contents, file := io.BytesIO())
    (FOLDER / f"{name}.pt.gz").write_bytes(gzip.compress(file.getvalue(), mtime=0))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(module, inputs, **options):
    """The bytes of a `.pt2` file, without the stack traces, which name this machine's folders."""
    program = torch.export.export(module, inputs, **options)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def save_program(name, function, *inputs, **options):
    program = exported(Function(function), copy.deepcopy(inputs), **options)
    save(name, {"program": program, "inputs": inputs, "results": function(*copy.deepcopy(inputs))})


def compressed(q, kv, ape, sink, angles, offsets):
    entries = c128.compress(kv, kv.flip(1), ape, offsets=offsets)
    options = {"ratio": 4, "window": 3, "q_norm_eps": 1e-6, "rope": (angles.cos(), angles.sin())}
    return c128.compressed_attention(
        q, kv, entries, offsets=offsets, sink=sink, return_lse=True, **options
    )


def indexer(q, kv, weights, ape, offsets):
    keys, batch = c128.compress(kv, kv, ape, offsets=offsets), {"ratio": 2, "offsets": offsets}
    indices = c128.index_topk(q, keys, weights, 3, **batch)
    _, lse = c128.compressed_attention(q, kv, keys, indices=indices, return_lse=True, **batch)
    return indices, c128.indexer_loss(q, keys, weights, indices, q, keys, lse, **batch)


def jagged(q, k, v, offsets, kv_offsets):
    options = {"causal": True, "window": 4, "return_lse": True}
    return c128.jagged_attention(q, k, v, offsets=offsets, kv_offsets=kv_offsets, **options)


def paged(kv_buffer, prompts, tokens, ape, lengths, slots):
    ring = {"ratio": 4, "overlap": True}
    plans = c128.plan_prefill(lengths, lengths, slots, num_tokens=prompts.shape[0], **ring)
    first = c128.compress_prefill(kv_buffer, prompts, ape, *plans, overlap=True)
    plan = c128.plan_decode(lengths + 1, slots, **ring)
    return first, c128.compress_decode(kv_buffer, tokens, ape, plan, overlap=True)


def chunks(offsets):
    return c128.prepare_lens(offsets), c128.prepare_chunk_indices(offsets, 4)


def write_programs():
    random, lengths, slots = torch.randn, torch.tensor([11, 6]), torch.tensor([1, 0])
    q, kv = random(ROWS, 2, 8), random(ROWS, 8)
    rows = {0: Dim("N")}
    shapes = ((rows, rows, None, None, rows, {0: Dim("bounds")}),)
    inputs = q, kv, random(4, 8), random(2), random(ROWS, 2), OFFSETS
    save_program("compressed", compressed, *inputs, dynamic_shapes=shapes)
    save_program("indexer", indexer, q, kv, random(ROWS, 2), random(2, 8), OFFSETS)
    keys = random(30, 1, 8), random(30, 1, 8)
    save_program("jagged", jagged, q, *keys, OFFSETS, torch.tensor([0, 9, 11, 30]))
    state = torch.zeros(4, 4, 16), random(17, 16), random(2, 16), random(4, 8)
    save_program("paged", paged, *state, lengths, slots)
    save_program("chunks", chunks, OFFSETS)


def new_layer(layer_type):
    layer = c128.nn.CompressedAttention(c128.nn.AttentionConfig(layer_type=layer_type, **SIZES))
    return with_random_biases(layer)


def with_random_biases(model):
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "position_bias")):
            torch.nn.init.normal_(parameter)
    return model


class Decoder(torch.nn.Module):
    def __init__(self, layer, cache):
        super().__init__()
        self.layer, self.cache = layer, cache

    def forward(self, x, batch):
        return self.layer(x, batch, cache=self.cache)


def write_decode_step():
    layer, x = new_layer(SPARSE), torch.randn(4, 8)
    cache = c128.Cache(layer, max_sequences=2, max_tokens=100)
    layer(torch.randn(27, 8), cache.extend([0, 1], [20, 7]), cache=cache)
    program = exported(Decoder(layer, cache), (x, cache.extend([], [], pad_to=4)))
    y = layer(x, cache.extend([1, 0], [2, 1], pad_to=4), cache=cache)
    save("decode", {"program": program, "config": vars(layer.config), "x": x, "y": y})


def write_pickles():
    layer, x = new_layer(SPARSE), torch.randn(ROWS, 8)
    save("layer", {"layer": layer, "x": x, "offsets": OFFSETS, "y": layer(x, OFFSETS)})
    batch = c128.Batch(OFFSETS, ROWS, ratios=[2], lengths=torch.tensor([4, 0, 17]))
    save("batch", {"batch": batch, "positions": c128.positions(batch), "y": layer(x, batch)})
    public = {name: getattr(c128, name) for name in c128.__all__ if name != "nn"}
    attend = functools.partial(c128.jagged_attention, causal=True)
    report = c128.explain(attend, *[torch.ones(1, 2, 1, 4)] * 3)
    save("names", {"public": public, "Slice": c128.distributed.Slice, "report": report})

    module = c128.route_sdpa(SelfAttention())
    y = module(torch.nested.nested_tensor_from_jagged(x[:22], OFFSETS)).values()
    save("routed", {"module": module, "x": x[:22], "offsets": OFFSETS, "y": y})


def write_generation():
    """Slot 2 is a fork, and the batch, which has a long sequence, is planned and not yet run."""
    layers, x = torch.nn.ModuleList(map(new_layer, LAYER_TYPES)), torch.randn(170, 8)
    cache = c128.Cache(layers, max_sequences=3, max_tokens=400, max_rollback=4)

    def run(x, batch):
        return [layer(x, batch, cache=cache) for layer in layers]

    run(x[:147], cache.extend([0, 1], [140, 7]))
    cache.fork([0], [2])
    batch = cache.extend([2, 1], [1, 20])
    stored = copy.deepcopy({"layers": layers, "cache": cache, "batch": batch})
    first = run(x[147:168], batch)
    cache.rollback([0], [3])
    second = run(x[168:], cache.extend([0, 2], [1, 1]))
    save("generation", stored | {"x": x[147:].clone(), "first": first, "second": second})


def write_patched_model():
    config = transformers.DeepseekV4Config(
        vocab_size=20,
        num_hidden_layers=3,
        layer_types=LAYER_TYPES,
        mlp_layer_types=["moe"] * 3,
        moe_intermediate_size=4,
        n_routed_experts=2,
        num_experts_per_tok=2,
        hc_mult=2,
        hc_sinkhorn_iters=2,
        initializer_range=0.2,
        bos_token_id=None,
        eos_token_id=None,
        attn_implementation="eager",
        experts_implementation="batched_mm",
        **SIZES,
    )
    model = c128.hf.patch(with_random_biases(transformers.DeepseekV4ForCausalLM(config)).eval())
    ids, cache = torch.randint(20, (2, 14)), transformers.DynamicCache()
    logits = model(ids, use_cache=False).logits
    tokens = model.generate(ids, max_new_tokens=4, do_sample=False)
    model(ids[:, :11], past_key_values=cache)
    with torch.enable_grad():
        unfilled = model(ids, use_cache=True).past_key_values
    pickled = {"model": model, "cache": cache, "unfilled": unfilled}
    release = transformers.__version__.rpartition(".")[0]
    save(f"patched-{release}", pickled | {"ids": ids, "logits": logits, "tokens": tokens})


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    if torch.__version__.startswith("2.11."):
        write_programs()
        write_decode_step()
        write_pickles()
        write_generation()
    write_patched_model()
