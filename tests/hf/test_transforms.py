"""A patched model inside `torch.func`, with forward-mode AD, and differentiated twice."""

import copy

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import c128_inductor as c128
from tests.support.hf_models import (
    CACHE,
    assert_close,
    documents,
    func_gradients,
    patched,
    tiny_model,
    transformers,
)
from tests.support.serving import HEAVY, SLIDING


@pytest.mark.parametrize("use_cache", [False, True])
def test_torch_func_grad_gives_the_unpatched_models_gradients(use_cache):
    plain, ids = tiny_model(index_topk=64), documents([150])[0][None]
    assert_close(*(func_gradients(x, ids, use_cache=use_cache) for x in (patched(plain), plain)))


@pytest.mark.parametrize("prefix", [0, 131])
@pytest.mark.parametrize("masked", [False, True])
def test_torch_func_grad_fills_and_continues_a_cache(device, prefix, masked):
    plain, ids = tiny_model(device, index_topk=64), documents([170], device)[0][None]

    def results(model, transform):
        cache = transformers.DynamicCache(config=model.config)

        def logits(weights, start, end):
            mask = torch.ones_like(ids[:, :end]) if masked else None
            options = {CACHE: cache, "attention_mask": mask}
            return torch.func.functional_call(model, weights, (ids[:, start:end],), options).logits

        def loss(weights):
            found = [logits(weights, prefix, 150), logits(weights, 150, 160)]
            with torch.no_grad():
                found.append(logits(weights, 160, 161))
            return torch.cat(found, 1).square().sum(2).mean()

        weights = {name: x.detach() for name, x in model.named_parameters()}
        with torch.no_grad():
            if prefix:
                logits(weights, 0, prefix)
        return transform(loss)(weights), logits(weights, 161, 170)

    def by_autograd(loss):
        def gradients(weights):
            leaves = {name: x.detach().requires_grad_() for name, x in weights.items()}
            return torch.autograd.grad(loss(leaves), [*leaves.values()], materialize_grads=True)

        return lambda weights: dict(zip(weights, gradients(weights), strict=True))

    # transformers cannot continue an older cache inside the transform.
    expected = results(patched(plain), by_autograd) if prefix else results(plain, grad)
    assert_close(results(patched(plain), grad), expected)


def loss_of(model, x, **options):
    return model(inputs_embeds=x, **options).logits.square().mean()


@pytest.mark.parametrize("filled_by", ["unpatched", "patched"])
def test_a_cache_that_a_model_returns_inside_grad_is_continued(device, filled_by):
    plain, x = tiny_model(device, index_topk=64), torch.randn(2, 140, 32, device=device)
    ours = patched(plain)

    def loss(x, first, second):
        cache = first(inputs_embeds=x[:, :131])[CACHE]
        return loss_of(second, x[:, 131:], **{CACHE: cache})

    first = plain if filled_by == "unpatched" else ours
    assert_close(grad(loss)(x, first, ours), grad(loss)(x, plain, plain))


def test_jacrev_goes_through_a_cache(device):
    plain, x = tiny_model(device), torch.randn(1, 12, 32, device=device)

    def logits(x, model):
        cache = model(inputs_embeds=x[:, :9])[CACHE]
        return model(inputs_embeds=x[:, 9:], **{CACHE: cache}).logits[0, -1, :3]

    assert_close(jacrev(logits)(x, patched(plain)), jacrev(logits)(x, plain))


def test_vmap_gives_each_samples_gradient(device):
    plain = tiny_model(device, layer_types=[SLIDING, HEAVY])
    ours, x = patched(plain), torch.randn(3, 1, 130, 32, device=device)
    expected = torch.stack([grad(loss_of, 1)(plain, sample) for sample in x])
    assert_close(vmap(grad(loss_of, 1), (None, 0))(ours, x), expected)


@pytest.mark.parametrize("prefix", ["outside", "inside", "returned"])
def test_each_sample_of_vmap_continues_a_cache(device, prefix):
    plain, x = tiny_model(device, index_topk=64), torch.randn(3, 1, 140, 32, device=device)
    ours, x[:, :, :126] = patched(plain), x[0, :, :126].clone()
    with torch.no_grad():
        outer = ours(inputs_embeds=x[0, :, :126])[CACHE]

    def logits(x):
        cache = copy.deepcopy(outer) if prefix == "outside" else transformers.DynamicCache()
        if prefix != "outside":
            given = {CACHE: cache} if prefix == "inside" else {}
            cache = ours(inputs_embeds=x[:, :126], **given)[CACHE]
        ours(inputs_embeds=x[:, 126:135], **{CACHE: cache})
        cache.crop(-4)
        return ours(inputs_embeds=x[:, 131:], **{CACHE: cache}).logits

    assert_close(vmap(logits)(x)[:, 0], plain(inputs_embeds=x[:, 0]).logits[:, 131:])


@pytest.mark.parametrize("name", ["attention_mask", "position_ids"])
def test_each_sample_of_vmap_has_its_own_marks(device, name):
    model, x = patched(tiny_model(device)), torch.randn(3, 2, 20, 32, device=device)
    marks = torch.rand(3, 2, 20, device=device) < torch.tensor([1, 0.8, 0.3]).to(x)[:, None, None]
    if name == "position_ids":
        marks = torch.arange(20, device=device) % torch.randint(3, 20, (3, 2, 1), device=device)
    gradient = grad(lambda x, marks: loss_of(model, x, **{name: marks}))
    assert_close(vmap(gradient)(x, marks), torch.stack([*map(gradient, x, marks)]))


def test_each_sample_of_vmap_has_its_own_padding_in_a_cache(device):
    model, x = patched(tiny_model(device)), torch.randn(3, 2, 20, 32, device=device)
    masks = torch.rand(3, 2, 20, device=device) < 0.7

    def logits(x, mask):
        cache = model(inputs_embeds=x[:, :11], attention_mask=mask[:, :11])[CACHE]
        found = model(inputs_embeds=x[:, 11:], attention_mask=mask, **{CACHE: cache}).logits
        return found * mask[:, 11:, None]

    with torch.no_grad():
        assert_close(vmap(logits)(x, masks), torch.stack([*map(logits, x, masks)]))


@pytest.mark.filterwarnings("ignore:c128. .* slow torch backend")
@pytest.mark.parametrize("cache", ["none", "returned", "outside"])
@pytest.mark.parametrize("how", ["jvp", "dual", "jacfwd", "hessian", "create_graph"])
def test_other_derivatives_are_the_unpatched_models(device, how, cache):
    plain, x = tiny_model(device, index_topk=64), torch.randn(1, 140, 32, device=device)
    at = torch.ones(2, device=device)

    def derivative(model):
        with torch.no_grad():
            outer = model(inputs_embeds=x[:, :126])[CACHE]

        def loss(scales):
            scaled = x * scales.repeat(16)
            if cache == "none":
                return loss_of(model, scaled, use_cache=False)
            given = model(inputs_embeds=scaled[:, :126])[CACHE] if cache == "returned" else outer
            return loss_of(model, scaled[:, 126:], **{CACHE: given})

        if how == "dual":
            with torch.no_grad(), forward_ad.dual_level():
                return forward_ad.unpack_dual(loss(forward_ad.make_dual(at, at))).tangent
        if how == "create_graph":
            return torch.autograd.functional.hessian(loss, at)
        if how == "jvp":
            return jvp(loss, (at,), (at,))
        return {"jacfwd": jacfwd, "hessian": hessian}[how](loss)(at)

    assert_close(derivative(patched(plain)), derivative(plain))


@torch.no_grad()
def test_the_quick_forms_of_a_decode_step_do_not_drop_a_tangent(gpu, monkeypatch):
    model = patched(tiny_model(gpu, layer_types=[SLIDING], hc_sinkhorn_iters=5)).bfloat16()
    x = torch.randn(1, 1, 32, device=gpu, dtype=torch.bfloat16)

    def tangent():
        with forward_ad.dual_level():
            logits = model(inputs_embeds=forward_ad.make_dual(x, x.flip(2))).logits
            return forward_ad.unpack_dual(logits).tangent

    found = tangent()
    monkeypatch.setattr("c128_inductor.nn._small_steps._DEVICES", ())
    assert_close(found, tangent())


def test_a_c128_cache_is_refused_by_name():
    model = patched(tiny_model())
    cache, x = c128.Cache(model), torch.randn(1, 5, 32)
    options = {CACHE: cache, "offsets": cache.extend([0], [5])}
    for transform in grad, jacfwd:
        with pytest.raises(ValueError, match=r"serves no call inside torch\.func"):
            transform(lambda x: loss_of(model, x, **options))(x)
    with pytest.raises(ValueError, match=r"no gradient through a call with a c128\.Cache"):
        loss_of(model, x, **options).backward()
