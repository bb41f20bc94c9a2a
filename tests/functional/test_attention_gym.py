"""Attention Gym's published mods run unchanged, and equal `flex_attention` on each sequence."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask, flex_attention

import c128_inductor as c128
from tests.support.harness import offsets_of

masks, mods = pytest.importorskip("attn_gym.masks"), pytest.importorskip("attn_gym.mods")

LENGTHS, HEADS, LONGEST = [16, 9], 4, 16


def of(module, name):
    return pytest.importorskip(f"attn_gym.{module}").__dict__[f"generate_{name}"]


def numbers(below, *shape):
    return torch.randint(below, shape)


DOCUMENTS = torch.tensor([0, 5, 7, 16])
PAIRS = 2, LONGEST, LONGEST
SCORE_MODS = {
    "alibi": lambda: mods.generate_alibi_bias(HEADS),
    "soft cap": lambda: mods.generate_tanh_softcap(2),
    "approximate soft cap": lambda: mods.generate_tanh_softcap(2, approx=True),
    "activation": lambda: of("mods.activation", "activation_score_mod")(),
    "sandwich": lambda: of("mods.sandwich", "sandwich_bias")(HEADS, LONGEST),
    "latent": lambda: of("mods.latent_attention", "mla_rope_score_mod")(
        torch.randn(2, HEADS, LONGEST, 8), torch.randn(2, 1, LONGEST, 8), HEADS, 0.3
    ),
    "graphormer": lambda: of("mods.graphormer", "graphormer_spatial_bias")(
        torch.randn(HEADS, 5), numbers(5, *PAIRS)
    ),
    "graphormer edges": lambda: of("mods.graphormer", "graphormer_edge_bias")(
        torch.randn(HEADS, 3, 5), numbers(5, *PAIRS, 3), numbers(4, *PAIRS)
    ),
}
MASK_MODS = {
    "causal": lambda: masks.causal_mask,
    "window": lambda: masks.generate_sliding_window(3),
    "prefix": lambda: masks.generate_prefix_lm_mask(4),
    "dilated": lambda: masks.generate_dilated_sliding_window(6, 2),
    "documents": lambda: masks.generate_doc_mask_mod(masks.causal_mask, DOCUMENTS),
    "packed": lambda: of("masks.document_mask", "packed_causal_doc_mask_mod")(DOCUMENTS),
    "batchified": lambda: masks.batchify.batchify_mask_mod(masks.causal_mask, 5),
    "diffusion": lambda: of("masks.block_diffusion", "block_diffusion_mask")(8, 2),
    "global": lambda: of("masks.global_sliding_window", "global_sliding_window")(
        2, numbers(5, LONGEST) == 0
    ),
    "flamingo": lambda: of("masks.flamingo", "vision_cross_attention_mask_mod")(
        torch.tensor([[0, 7], [4, 16]]), 8
    ),
    "tree": lambda: of("masks.jetspec", "jetspec_tree_causal_mask_mod")(3, numbers(2, 16, 16)),
    "jetspec": lambda: of("masks.jetspec", "jetspec_training_mask_mod")(3, 4),
    "natten": lambda: of("masks.natten", "natten")(4, 4, 3, 3),
    "tiled natten": lambda: of("masks.natten", "tiled_natten")(4, 4, 3, 3, 2, 2),
    "morton natten": lambda: of("masks.natten", "morton_natten")(4, 4, 3, 3),
    "shared prefix": lambda: of("masks.shared_prefix", "shared_prefix_mask_mod")(
        DOCUMENTS, torch.tensor([0, 0, 0])
    ),
    "tiles": lambda: of("masks.sta", "sta_mask_mod_2d")((2, 6), (2, 2), (1, 2), 3),
    "3-d tiles": lambda: of("masks.sta", "sta_mask_mod_3d")((2, 2, 4), (1, 2, 2), (1, 1, 2)),
    "spatial": lambda: of("masks.svg", "spatial_head_mask_mod")(2, 2, 4, 1, True, 2),
    "temporal": lambda: of("masks.svg", "temporal_head_mask_mod")(2, 2, 7, 1),
    "selected": lambda: of("masks.vsa", "vsa_mask_mod")(
        numbers(4, 2, HEADS, 4, 2), 4, numbers(4, 4) + 1
    ),
}


def flex(b, q, score_mod=None, mask_mod=None):
    def both(score, _, h, q_idx, kv_idx):
        score = score if score_mod is None else score_mod(score, _ + b, h, q_idx, kv_idx)
        return torch.where(seen[h, q_idx, kv_idx], score, -torch.inf)

    seen = torch.ones(HEADS, len(q), len(q), dtype=torch.bool)
    if mask_mod is not None:
        seen = create_mask(mask_mod, b + 1, HEADS, len(q), len(q), "cpu")[b]
    q = q.transpose(0, 1)[None]
    torch.compiler.reset()
    return flex_attention(q, q, q, both)[0].transpose(0, 1)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("name", [*SCORE_MODS, *MASK_MODS])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_published_mod_equals_flex_attention(name, compiled):
    options = {"score_mod": SCORE_MODS[name]()} if name in SCORE_MODS else {}
    options = options or {"mask_mod": MASK_MODS[name]()}
    q, attend = torch.randn(sum(LENGTHS), HEADS, 8), c128.jagged_attention
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    out = attend(q, q, q, offsets=offsets_of(LENGTHS, "cpu"), **options)
    expected = [flex(b, x, **options) for b, x in enumerate(q.split(LENGTHS))]
    torch.testing.assert_close(out, torch.cat(expected))
