"""`attn_implementation="c128"` gives what eager attention gives on each text alone."""

import copy
import pickle

import pytest
import torch

import c128_inductor as c128
from c128_inductor.hf import _interface, _layout
from tests.support.harness import LargestTensor, spy
from tests.support.hf_models import assert_close, documents, padded, tiny_model
from tests.support.hf_ordinary import (
    DECODERS,
    LENGTHS,
    WINDOW,
    batch_of,
    each_alone,
    eager_and_ours,
    transformers,
    with_gradients,
)

FORMS = ("left", "right", "position_ids", "cu_seq_lens", "packed and padded")


def assert_like_each_alone(eager, ours, texts, form, **options):
    batch, is_token = batch_of(texts, form)
    actual = with_gradients(ours, ours(**batch, **options).logits[is_token])
    assert_close(actual, with_gradients(eager, each_alone(eager, texts)))


@pytest.mark.parametrize("name", [*DECODERS, "modernbert", "bert"])
def test_every_form_of_batch_trains_like_each_text_alone(name):
    eager, ours = eager_and_ours(name)
    for form in FORMS:
        assert_like_each_alone(eager, ours, documents(LENGTHS), form)


@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
def test_documents_are_kept_apart_with_or_without_a_cache_and_without_patch(name):
    eager, _ = eager_and_ours(name)
    ours = type(eager)._from_config(copy.deepcopy(eager.config), attn_implementation="c128")
    ours.load_state_dict(eager.state_dict())
    for use_cache in True, False:
        assert_like_each_alone(eager, ours, documents(LENGTHS), "position_ids", use_cache=use_cache)


def test_seq_idx_marks_documents_and_tokens_past_cu_seq_lens_are_padding():
    eager, ours = eager_and_ours("qwen3")
    texts = documents((5, 9))
    ids, expected = torch.cat(texts)[None], each_alone(eager, texts)
    numbers = torch.tensor([[0] * 5 + [1] * 9])
    assert_close(ours(ids, seq_idx=numbers).logits[0], expected)
    spare = torch.cat([ids, ids], dim=1)
    for mask in None, torch.ones_like(spare):
        logits = ours(spare, mask, cu_seq_lens_q=torch.tensor([0, 5, 5, 14])).logits
        assert_close(logits[0, :14], expected)


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "modernbert", "bert"])
def test_a_gap_is_hidden_and_counts_towards_a_window_as_in_eager_attention(name):
    eager, ours = eager_and_ours(name)
    batch, is_token = batch_of(documents(LENGTHS), "gaps")
    assert_close(*(with_gradients(x, x(**batch).logits[is_token]) for x in (ours, eager)))


def test_a_row_of_padding_alone_changes_no_other_and_stays_finite():
    eager, ours = eager_and_ours("gemma2")
    texts = documents((0, 9, 0))
    logits = ours(**padded(texts, "left")).logits
    assert logits.isfinite().all()
    assert_close(logits[1], each_alone(eager, texts[1:2]))


def test_padding_in_an_encoder_without_a_window_attends_as_in_eager_attention():
    eager, ours = eager_and_ours("bert")
    batch, _ = batch_of(documents(LENGTHS), "right")
    assert_close(ours(**batch).logits, eager(**batch).logits)


@pytest.mark.parametrize("name", ["t5", "bart"])
@pytest.mark.parametrize("target_lengths", [(4, 9, 2, 7), LENGTHS[::-1]], ids=["short", "square"])
def test_an_encoder_decoder_trains_like_each_pair_alone(name, target_lengths):
    eager, ours = eager_and_ours(name)
    sources, targets = documents(LENGTHS), documents(target_lengths)
    pairs = zip(sources, targets, strict=True)
    alone = [eager(x[None], decoder_input_ids=y[None]).logits[0] for x, y in pairs]
    expected = with_gradients(eager, torch.cat(alone))
    decoder = {f"decoder_{key}": x for key, x in padded(targets, "right").items()}
    unhooked = copy.deepcopy(eager)
    for part in unhooked, unhooked.get_encoder(), unhooked.get_decoder():
        part.set_attn_implementation("c128")
    for model in ours, unhooked:
        logits = model(**padded(sources, "right"), **decoder).logits
        assert_close(with_gradients(model, logits[decoder["decoder_input_ids"] != 0]), expected)


@pytest.mark.parametrize("use_cache", [False, True])
def test_chunks_count_from_the_start_of_each_document(use_cache):
    eager, ours = eager_and_ours("llama4_text")
    for form in FORMS:
        assert_like_each_alone(eager, ours, documents(LENGTHS), form, use_cache=use_cache)


@pytest.mark.parametrize("overlay", ["or_mask_function", "and_mask_function", "block_sequence_ids"])
def test_an_overlay_on_the_causal_mask_is_kept(overlay):
    ids, blocks = documents([24])[0].view(2, 12), torch.tensor([[-1, 0, 0, 0, -1, 1] * 2] * 2)
    overlays = {
        "or_mask_function": lambda b, h, q, kv: kv < 3 + b,
        "and_mask_function": lambda b, h, q, kv: (q - kv) % 2 == 0,
        "block_sequence_ids": blocks,
    }

    def logits(model):
        mask = transformers.masking_utils.create_causal_mask(
            model.config, torch.empty(2, 12, 0), None, None, **{overlay: overlays[overlay]}
        )
        return model(ids, {"full_attention": mask}).logits

    eager, ours = eager_and_ours("qwen3")
    assert_close(logits(ours), logits(eager))
    assert not torch.allclose(logits(ours), ours(ids).logits, atol=1e-2)


@pytest.mark.parametrize("shape", [(2, 1, 9, 9), (1, 4, 9, 9), (2, 1, 1, 9)])
def test_a_mask_of_four_dimensions_replaces_the_models_own(shape):
    eager, ours = eager_and_ours("qwen3")
    ids, is_seen = documents([18])[0].view(2, 9), (torch.rand(shape) < 0.6) | (torch.arange(9) == 4)
    additive = torch.zeros(shape).masked_fill(~is_seen, torch.finfo().min)
    for mask in is_seen, additive:
        assert_close(ours(ids, mask).logits, eager(ids, additive).logits)


def test_a_model_that_makes_no_mask_attends_to_everything():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.SwinConfig(  # which adds a learned bias, as a mask
        image_size=16, embed_dim=8, depths=[2], num_heads=[2], window_size=2
    )
    images = torch.randn(2, 3, 16, 16)
    for eager in (
        transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=4, **sizes)),
        transformers.SwinModel(config),
    ):
        ours = c128.hf.patch(copy.deepcopy(eager.eval()))
        assert_close(*(with_gradients(x, x(images).last_hidden_state) for x in (ours, eager)))


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_model_may_hand_the_mask_that_it_made_to_its_language_model(use_cache):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    config = transformers.PaliGemmaConfig(
        text_config=sizes | heads | {"vocab_size": 50, "initializer_range": 0.2},
        vision_config=sizes | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        image_token_index=50,
    )
    eager = transformers.PaliGemmaModel._from_config(config, attn_implementation="eager").eval()
    ours = c128.hf.patch(copy.deepcopy(eager))
    batch, is_token = batch_of(documents(LENGTHS), "right")
    del batch["position_ids"]
    batch["token_type_ids"] = (is_token.cumsum(1) > 4).long()  # the first four see each other
    assert_close(*(x(**batch, use_cache=use_cache)[0][is_token] for x in (ours, eager)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient_even_with_dropout(reentrant):
    for name, fields in ("gemma2", {"attention_dropout": 0.3}), ("t5", {"dropout_rate": 0.3}):
        _, ours = eager_and_ours(name, **fields)
        batch = batch_of(documents(LENGTHS), "gaps" if name == "t5" else "cu_seq_lens")[0]
        if name == "t5":
            batch["decoder_input_ids"] = batch.pop("position_ids")
        without_dropout, results = ours(**batch).logits, []
        for _ in range(2):
            torch.manual_seed(1)
            results.append(with_gradients(ours, ours.train()(**batch, use_cache=False).logits))
            ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_close(*results)
        assert not torch.allclose(results[0]["logits"], without_dropout, atol=1e-2)


def test_autocast_narrows_the_inputs_as_it_does_for_sdpa():
    _, ours = eager_and_ours("qwen3")
    q = torch.randn(1, 4, 9, 64)
    with torch.autocast("cpu", torch.bfloat16), spy(_interface, "jagged_attention") as calls:
        ours(**batch_of(documents(LENGTHS), "position_ids")[0]).logits.sum().backward()
        assert _interface.attention(ours, q, q, q)[0].dtype == torch.bfloat16
    assert {x.dtype for call in calls.call_args_list for x in call.args} == {torch.bfloat16}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("use_cache", [False, True])
def test_the_layers_share_one_batch_and_need_no_mod(form, use_cache):
    _, ours = eager_and_ours("gemma2", layer_types=["sliding_attention"] * 2)
    with spy(_interface, "jagged_attention") as calls:
        ours(**batch_of(documents(LENGTHS), form)[0], use_cache=use_cache)
    first, second = (call.kwargs for call in calls.call_args_list)
    assert first["offsets"] is second["offsets"]
    expected = {"kv_offsets": None, "score_mod": None, "mask_mod": None, "window": WINDOW}
    assert {name: first[name] for name in expected} == expected


def test_queries_keys_and_values_reach_the_op_without_a_copy():
    q, k, v = (torch.randn(2, 9, heads, 8).transpose(1, 2) for heads in (4, 2, 2))
    with spy(_interface, "jagged_attention") as calls:
        _interface.attention(torch.nn.Identity(), q, k, v)
    assert [x.data_ptr() for x in calls.call_args.args] == [x.data_ptr() for x in (q, k, v)]


@pytest.mark.parametrize(
    ("name", "form"), [("gemma2", "position_ids"), ("modernbert", "gaps"), ("t5", "right")]
)
def test_no_tensor_has_tokens_by_tokens_elements(name, form):
    _, ours = eager_and_ours(name, num_attention_heads=2, num_key_value_heads=1, hidden_size=32)
    batch = batch_of(documents([600]), form)[0]
    if name == "t5":
        batch["decoder_input_ids"] = batch.pop("position_ids") % 50
    with torch.no_grad(), LargestTensor() as largest:
        ours(**batch)
    assert largest.elements < 600 * 600 / 2


def test_unpatch_restores_the_model_and_a_patched_one_pickles():
    eager, ours = eager_and_ours("t5")
    ids = documents([9])[0][None]
    assert ours.state_dict().keys() == eager.state_dict().keys()
    expected = eager(ids, decoder_input_ids=ids).logits
    with spy(_interface, "jagged_attention") as calls:
        restored = pickle.loads(pickle.dumps(c128.hf.patch(ours)))
        assert_close(restored(ids, decoder_input_ids=ids).logits, expected)
        assert calls.call_count == 6
        assert torch.equal(c128.hf.unpatch(ours)(ids, decoder_input_ids=ids).logits, expected)
        assert calls.call_count == 6


def test_a_mask_follows_its_layer_to_another_device():
    _, ours = eager_and_ours("qwen3")
    make = transformers.masking_utils.create_causal_mask
    mask = make(ours.config, torch.empty(1, 4, 0), torch.tensor([[1, 0, 1, 1]]), None)
    marks = _interface.Marks()
    moved = mask.to(torch.device("meta")).layout(marks)
    assert moved.is_key.is_meta and moved.queries._table().is_meta
    assert mask.to("cpu") is mask and mask.layout(marks).queries._table().is_cpu


def test_a_document_begins_where_positions_fall_or_are_zero_whatever_padding_holds():
    positions = torch.tensor([[1, 0, 0, 1, 9, 2, 2, 7, 3, 0]])
    is_token = torch.tensor([[0, 1, 1, 1, 0, 1, 1, 1, 1, 0]]).bool()
    assert _layout.marked_starts(positions, None, is_token)[0].nonzero().tolist() == [[2], [8]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_attentions": True}, "no output_attentions"),
        ({"indices": torch.zeros(1)}, "takes no indices"),
        ({"attention_mask": torch.ones(1, 1, 8, 7)}, r"must broadcast to \[1, 4, 8, 8\]"),
        ({"attention_mask": torch.ones(1, 8, 8)}, r"attention_mask must have shape \[B, T\]"),
        ({"attention_mask": torch.ones(1, 1, 8, 8).long()}, "attention_mask must have dtype"),
        ({"cu_seq_lens_q": torch.tensor([0, 9])}, "cu_seq_lens_q must end within"),
        (
            {"cu_seq_lens_q": torch.tensor([0, 3, 8]), "cu_seq_lens_k": torch.tensor([0, 4, 8])},
            "cu_seq_lens_k must equal",
        ),
        (
            {"input_ids": torch.ones(2, 4).long(), "cu_seq_lens_q": torch.tensor([0, 8])},
            "needs a batch of one row",
        ),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(arguments, message):
    _, ours = eager_and_ours("qwen3")
    with pytest.raises((ValueError, TypeError), match=message):
        ours(**{"input_ids": torch.ones(1, 8).long()} | arguments)


def test_packed_documents_are_refused_after_cached_tokens_and_in_cross_attention():
    ids, bounds = torch.ones(1, 4).long(), torch.tensor([0, 2, 4])
    _, ours = eager_and_ours("qwen3")
    for marks in {"position_ids": torch.tensor([[4, 5, 0, 1]])}, {"cu_seq_lens_q": bounds}:
        with pytest.raises(ValueError, match="cannot follow cached tokens"):
            ours(ids, past_key_values=ours(ids).past_key_values, **marks)
    with pytest.raises(ValueError, match="cross attention takes no cu_seq_lens_q"):
        eager_and_ours("t5")[1](ids, decoder_input_ids=ids, cu_seq_lens_q=bounds)


def test_a_model_that_computes_with_its_mask_is_refused():
    ids = torch.ones(1, 8).long()
    config = transformers.BloomConfig(vocab_size=4, hidden_size=8, n_layer=1, n_head=2)
    with pytest.raises(TypeError, match="uses the attention interface, got BloomModel"):
        c128.hf.patch(transformers.BloomModel(config))
    bloom = transformers.BloomModel._from_config(config, attn_implementation="c128")
    with pytest.raises(ValueError, match="builds no mask tensor"):
        bloom(ids)
    unpatched = tiny_model()
    unpatched.set_attn_implementation("c128")
    with pytest.raises((ValueError, AttributeError), match="attention_mask"):
        unpatched(ids)
