"""A patched model whose modules have been moved, dropped, replaced or copied."""

import copy

import pytest
import torch

import c128_inductor as c128
from tests.support.hf_models import CACHE, assert_close, documents, patched, tiny_model


def with_two_adapters(model, saved):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["lm_head"], modules_to_save=[saved])
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", config)
    for name, parameter in model.named_parameters():
        if name.endswith("position_bias"):
            torch.nn.init.normal_(parameter)
    return model.eval()


@pytest.mark.parametrize("order", [[2, 0, 1], [0, 2]])
@torch.no_grad()
def test_a_model_whose_layers_were_moved_or_dropped_generates(order):
    plain, ids = tiny_model(index_topk=64), documents([140])[0][None]
    plain.model.layers = torch.nn.ModuleList(plain.model.layers[number] for number in order)
    ours = patched(plain)
    logits = ours(ids[:, 131:], **{CACHE: ours(ids[:, :131])[CACHE]}).logits
    assert_close(logits, ours(ids, use_cache=False).logits[:, 131:])


@pytest.mark.parametrize("saved", ["self_attn", "layers.1"])
def test_pefts_modules_to_save_may_copy_attention(saved):
    plain, ids = with_two_adapters(tiny_model(index_topk=64), saved), documents([140])[0][None]
    ours = patched(plain)
    logits = ours(input_ids=ids[:, 131:], **{CACHE: ours(input_ids=ids[:, :131])[CACHE]}).logits
    assert_close(logits, plain(input_ids=ids).logits[:, 131:])


@pytest.mark.parametrize("number", range(3))
def test_an_unpatched_layer_is_refused_until_the_model_is_patched_again(number):
    plain, ids = tiny_model(), documents([9])[0][None]
    ours = patched(plain)
    ours.model.layers[number] = copy.deepcopy(plain.model.layers[number])
    with pytest.raises(ValueError, match="an unpatched layer: patch it again"):
        ours(ids)
    assert_close(c128.hf.patch(ours)(ids).logits, plain(ids).logits)


@torch.no_grad()
def test_an_unpatched_models_cache_may_have_room_for_a_dropped_layer():
    plain, ids = tiny_model(), documents([12])[0][None]
    del plain.model.layers[2]
    logits = patched(plain)(ids[:, 9:], **{CACHE: plain(ids[:, :9])[CACHE]}).logits
    assert_close(logits, plain(ids).logits[:, 9:])


@pytest.mark.parametrize("adapter", ["default", "other"])
@torch.no_grad()
def test_an_unpatched_models_cache_is_converted_with_the_active_copys_weights(adapter):
    plain, ids = with_two_adapters(tiny_model(), "self_attn"), documents([20])[0][None]
    plain.set_adapter(adapter)
    logits = patched(plain)(input_ids=ids[:, 9:], **{CACHE: plain(input_ids=ids[:, :9])[CACHE]})
    assert_close(logits.logits, plain(input_ids=ids).logits[:, 9:])


@pytest.mark.parametrize("saved", ["compressor", "indexer"])
def test_a_copy_of_a_compressor_for_each_row_is_refused_as_it_is_unpatched(saved):
    ids = torch.stack(documents([9] * 2))
    for model in tiny_model(), patched(tiny_model()):
        with pytest.raises((TypeError, ValueError), match=r"Mixed batching|use set_adapter"):
            with_two_adapters(model, saved)(input_ids=ids, adapter_names=["default", "other"])
