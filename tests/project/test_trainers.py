"""The stand-ins of the trainers' guide, against each package's own reference implementation."""

import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.support.harness import ROOT, offsets_of, random_indices, run

AUTOMODEL = "nemo_automodel.components.models"
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_nextn_predict_layers": 0,
    "num_attention_heads": 4,
    "head_dim": 32,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 16,
    "o_lora_rank": 8,
    "o_groups": 2,
    "sliding_window": 5,
}


@pytest.fixture
def guide():
    page, names = (ROOT / "docs" / "guide" / "trainers.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)), names)
    return names


@pytest.fixture
def automodel(guide, monkeypatch):
    """The modules of DeepSeek-V4's and V4.1's layers, patched, and the function that they had."""
    v4 = pytest.importorskip(f"{AUTOMODEL}.deepseek_v4.layers")
    v41 = pytest.importorskip(f"{AUTOMODEL}.deepseek_v41.attention")
    theirs = v4.dsv4_sparse_attention
    for module in v4, v41:
        monkeypatch.setattr(module, "dsv4_sparse_attention", theirs)  # restores it afterwards
    guide["patch_automodel"]()
    return SimpleNamespace(v4=v4, v41=v41, reference=theirs)


def test_automodels_call_gives_its_references_results(automodel):
    inputs = {"q": torch.randn(2, 9, 4, 16), "kv": torch.randn(2, 14, 16), "sinks": torch.randn(4)}
    indices = random_indices(18, 6, "cpu").view(2, 9, 6)
    options = {"topk_idxs": indices, "sm_scale": 0.3, "backend": "sparse_torch"}
    assert automodel.v4.dsv4_sparse_attention is not automodel.reference
    ours = run(partial(automodel.v4.dsv4_sparse_attention, **options), inputs)
    torch.testing.assert_close(ours, run(partial(automodel.reference, **options), inputs))


def assert_matches_dense_attention(build, call, nemo):
    """Without the stand-in, a layer with `attn="tilelang"` raises on the CPU."""
    dense, ours = (
        build(nemo.BackendConfig(attn=attn, linear="torch", rms_norm="torch_fp32")).float()
        for attn in ("eager", "tilelang")
    )
    for weight in dense.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    ours.load_state_dict(dense.state_dict())
    inputs = {"x": torch.randn(2, 20, SIZES["hidden_size"])}
    torch.testing.assert_close(*(run(partial(call, layer), inputs) for layer in (ours, dense)))


def test_automodels_v4_layer_runs_on_the_stand_in(automodel):
    nemo = automodel.v4
    config = nemo.DeepseekV4Config(**SIZES, compress_ratios=[8])
    rotary = nemo.DeepseekV4RotaryEmbedding(1e4, config.head_dim, 0.5)

    def call(layer, x):
        rope = rotary(x, torch.arange(x.shape[1])[None])
        mask = nemo.build_causal_padding_mask(
            None, x.shape[1], x.dtype, x.device, len(x), config.sliding_window
        )
        return layer(x, rope, mask, rope, rotary)[0]

    assert_matches_dense_attention(partial(nemo.DeepseekV4Attention, config, 0), call, nemo)


def test_automodels_v41_layer_runs_on_the_stand_in(automodel):
    nemo = automodel.v41
    lists = "kv_source_layer_ids", "index_source_layer_ids", "dspark_target_layer_ids"
    empty = {name: [] for name in (*lists, "engram_layer_ids", "engram_num_embeddings")}
    config = nemo.DeepseekV41TextConfig(
        **SIZES, **empty, compress_ratios=[0], candidate_source_layer_id=-1, dtype="float32"
    )

    def call(layer, x):
        positions, state = torch.arange(x.shape[1])[None], nemo.DeepseekV41AttentionState()
        return layer(x, position_ids=positions, state=state).hidden_states

    assert_matches_dense_attention(partial(nemo.DeepseekV41Attention, config, 0), call, nemo)


@pytest.mark.parametrize("lengths", [[30], [17, 0, 3, 22]], ids=["one", "packed"])
@pytest.mark.parametrize("k", [0, 3], ids=["sliding", "sparse"])
def test_torchtitans_call_gives_its_references_results(guide, lengths, k):
    gym = pytest.importorskip("attn_gym.sparse.gather_attn")
    counts, rows = [length // 4 if k else 0 for length in lengths], sum(lengths)
    positions = torch.cat([torch.arange(length) for length in lengths])[:, None]
    indices = random_indices(rows, k, "cpu", most=7)
    indices = indices.where(indices <= positions, -1)  # some lie past the document's entries
    inputs = {
        "query": torch.randn(1, 4, rows, 16),
        "local_kv": torch.randn(1, 1, rows, 16),
        "attention_sink": torch.randn(4),
    }
    options = {"kv_indices": indices[None], "sliding_window_size": 5, "scale": 0.3}
    (inputs if k else options)["sparse_kv"] = torch.randn(1, 1, sum(counts), 16)
    for name, sizes in ("cu_seqlens", lengths), ("cu_seqlens_k", counts):
        options[name] = offsets_of(sizes, "cpu", torch.int32) if len(lengths) > 1 else None

    def call(function, **tensors):
        out, aux = function(
            **tensors, **options, impl="reference", return_aux=gym.AuxRequest(lse=True)
        )
        return out, aux.lse

    ours, theirs = (run(partial(call, f), inputs) for f in (guide["gather_attn"], gym.gather_attn))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("lengths", [[30], [17, 3, 22]], ids=["one", "packed"])
@pytest.mark.parametrize("kind", ["SlidingWindow", "HeavilyCompressed", "CompressedSparse"])
def test_torchtitans_layers_run_on_the_stand_in(guide, monkeypatch, kind, lengths):
    pytest.importorskip("torch", minversion="2.16")  # torchtitan fails to import on 2.11
    titan = pytest.importorskip("torchtitan.models.deepseek_v4.attention")
    ratio, rows = 1 if kind == "SlidingWindow" else 4, sum(lengths)
    config = getattr(titan, f"{kind}Attention").Config(
        window_size=5, compress_ratio=ratio, softmax_scale=0.3, index_topk=3
    )
    positions = torch.cat([torch.arange(length) for length in lengths])
    options = {"attention_metadata": config.build_attention_metadata(positions)}
    shapes = {"q": (rows, 4, 16), "swa_k": (rows, 16), "attn_sink": (4,)}
    inputs = {name: torch.randn(shape) for name, shape in shapes.items()}
    if ratio > 1:
        inputs["cmp_k"] = torch.randn(rows // ratio, 16)
    if kind == "CompressedSparse":
        shapes = {"idx_q": (rows, 2, 8), "idx_k": (rows // ratio, 8), "idx_w": (rows, 2)}
        options |= {name: torch.randn(shape) for name, shape in shapes.items()}
    call = partial(config.build(), **options)
    theirs = run(call, inputs)
    monkeypatch.setattr(titan, "gather_attn", None)  # restores it afterwards
    guide["patch_torchtitan"]()
    torch.testing.assert_close(run(call, inputs), theirs)
