"""A patched model inside `torch.func`."""

import pytest
import torch
from torch.func import grad, jacrev, vmap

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


def test_vmap_takes_no_cache_and_leaves_it_as_it_was():
    model, x = patched(tiny_model()), torch.randn(2, 1, 5, 32)
    cache = model(inputs_embeds=x[0])[CACHE]
    with pytest.raises(ValueError, match="no cache inside vmap"):
        vmap(lambda x: loss_of(model, x, **{CACHE: cache}))(x)
    whole = model(inputs_embeds=x.view(1, 10, 32)).logits
    assert_close(model(inputs_embeds=x[1], **{CACHE: cache}).logits, whole[:, 5:])


def test_grad_names_a_c128_cache_as_having_no_gradient():
    model = patched(tiny_model())
    cache, x = c128.Cache(model), torch.randn(1, 5, 32)
    options = {CACHE: cache, "offsets": cache.extend([0], [5])}
    with pytest.raises(ValueError, match="has copied this batch"):
        grad(loss_of, 1)(model, x, **options)
    with pytest.raises(ValueError, match="no gradient through a call that continues a cache"):
        grad(lambda x: loss_of(model, x, **options))(x)


@pytest.mark.parametrize("name", ["attention_mask", "position_ids"])
def test_vmap_takes_only_marks_that_the_samples_share(name):
    model, x = patched(tiny_model()), torch.randn(2, 1, 5, 32)
    marks = (torch.arange(5) if name == "position_ids" else torch.arange(5).sign()).expand(2, 1, 5)
    gradient = grad(lambda x, marks: loss_of(model, x, **{name: marks}))
    with pytest.raises(ValueError, match=f"all samples must share {name}"):
        vmap(gradient)(x, marks)
    assert_close(vmap(gradient, (0, None))(x, marks[0])[1], gradient(x[1], marks[1]))
