"""The stand-ins of the trainers' guide, against each package's own reference implementation."""

import re
from functools import partial

import pytest
import torch

from tests.support.harness import ROOT, offsets_of, random_indices, run


@pytest.fixture
def guide():
    page, names = (ROOT / "docs" / "guide" / "trainers.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)), names)
    return names


def test_automodels_call_gives_its_references_results(guide, monkeypatch):
    layers = pytest.importorskip("nemo_automodel.components.models.deepseek_v4.layers")
    inputs = {"q": torch.randn(2, 9, 4, 16), "kv": torch.randn(2, 14, 16), "sinks": torch.randn(4)}
    indices = random_indices(18, 6, "cpu").view(2, 9, 6)
    options = {"topk_idxs": indices, "sm_scale": 0.3, "backend": "sparse_torch"}
    theirs = layers.dsv4_sparse_attention
    monkeypatch.setattr(layers, "dsv4_sparse_attention", theirs)  # restores it afterwards
    guide["patch_automodel"]()
    assert layers.dsv4_sparse_attention is guide["dsv4_sparse_attention"]
    ours = run(partial(layers.dsv4_sparse_attention, **options), inputs)
    torch.testing.assert_close(ours, run(partial(theirs, **options), inputs))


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
