"""Forward-mode and second derivatives are right or refused, however transforms are nested."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev

import c128_inductor as c128
from tests.support.harness import offsets_of, small_layer
from tests.support.targets import Target


def functions(device):
    """Each takes `x` `[9, 4]`, whose last row is padding."""
    generator = torch.Generator().manual_seed(0)
    q, kv = (torch.randn(9, *x, 4, generator=generator).double().to(device) for x in ([2], []))
    call = {"offsets": offsets_of([5, 0, 3], device)}
    lists, rope = torch.arange(2, device=device).expand(9, 2), (kv[:, :1], kv[:, 1:2])

    def attention(x, **options):
        given = {"ratio": 2, "window": 3, "sink": x[0, :2], "q_norm_eps": 0.1, "rope": rope}
        results = c128.compressed_attention(q * x[:, None], x, x * kv, **given | call | options)
        return torch.cat([y.flatten() for y in results])

    def jagged(x, **options):
        heads = x[:, None]
        return c128.jagged_attention(q * heads, heads, heads.sin(), causal=True, **call, **options)

    def loss(x, indices):
        return c128.indexer_loss(
            q * x[:, None], x, x[:, :2], indices, q, kv, q[..., 0], ratio=2, **call
        )

    return {
        "compress": lambda x: c128.compress(x * kv, x, x[:2], overlap=True, **call),
        "attention": lambda x: attention(x, return_lse=True),
        "listed": lambda x: attention(x, indices=lists),
        "composite": lambda x: torch.ops.c128.compressed_attention(q, x, **call)[0],
        "sparse": lambda x: c128.sparse_attention(q * x[:, None], x, lists, **call),
        "jagged": jagged,
        "softcap": lambda x: jagged(x, softcap=2.0),
        "mod": lambda x: jagged(x, score_mod=lambda score, b, h, i, j: score * x[j, h]),
        "loss": lambda x: loss(x, lists),
        "dense loss": lambda x: loss(x, None),
    }


NAMES = [*functions("cpu")]
X = torch.randn(9, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


@pytest.mark.filterwarnings("ignore:c128. .* slow torch backend")
@pytest.mark.parametrize("name", NAMES)
def test_tangents_and_second_derivatives_match_finite_differences(device, name):
    function, x = functions(device)[name], X.to(device, copy=True).requires_grad_()
    options = {"fast_mode": True, "nondet_tol": 1e-10}
    assert gradcheck(function, x, check_forward_ad=True, **options)
    assert gradgradcheck(function, x, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("name", [x for x in NAMES if x != "composite"])
def test_every_nesting_of_transforms_gives_the_same_hessian(name):
    function, at = functions("cpu")[name], torch.ones(4, dtype=torch.float64)

    def total(scales):
        return function(X * scales).square().sum()

    expected = torch.autograd.functional.hessian(total, at)
    assert expected.any()
    for nested in hessian(total), jacfwd(jacfwd(total)), jacrev(jacfwd(total)), jacrev(grad(total)):
        torch.testing.assert_close(nested(at), expected)


def test_a_gradient_carries_the_tangent_of_its_own_input():
    y = functions("cpu")["attention"](x := X.clone().requires_grad_())
    (expected,) = torch.autograd.grad(y, x, tangent := torch.randn_like(y), retain_graph=True)
    with forward_ad.dual_level():
        (found,) = torch.autograd.grad(y, x, forward_ad.make_dual(torch.ones_like(y), tangent))
        torch.testing.assert_close(forward_ad.unpack_dual(found).tangent, expected)


def test_an_op_that_no_tangent_reaches_runs_its_kernel():
    with forward_ad.dual_level():
        assert "compress" in [x.op for x in c128.explain(functions("cpu")["compress"], X).calls]


@pytest.mark.parametrize("name", ["attention", "jagged"])
def test_compiled_code_refuses_a_tangent_that_it_makes(name):
    function = functions("cpu")[name]

    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent

    with pytest.raises(NotImplementedError, match="only eager code takes those"):
        torch.compile(tangent, backend="aot_eager", fullgraph=True)(X)


LENGTH, SLOT = torch.tensor([4]), torch.tensor([0])
BUFFER, APE = torch.ones(1, 2, 4), torch.ones(2, 2)
PAGED = {
    "prefill": lambda x: c128.compress_prefill(
        BUFFER.clone(), x, APE, *c128.plan_prefill(LENGTH, LENGTH, SLOT, num_tokens=4, ratio=2)
    ),
    "decode": lambda x: c128.compress_decode(
        BUFFER.clone(), x[:1], APE, c128.plan_decode(LENGTH, SLOT, ratio=2)
    ),
}


@pytest.mark.parametrize("name", PAGED)
def test_the_paged_compressor_refuses_a_tangent_of_any_transform(name):
    x = torch.ones(4, 4)
    with pytest.raises(NotImplementedError, match="has a tangent"):
        jacfwd(jacfwd(lambda x, t: PAGED[name](x).sum() * t, argnums=1))(x, torch.ones(()))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="has a tangent"):
        PAGED[name](forward_ad.make_dual(x, x))


def test_a_cache_refuses_a_tangent():
    layer = small_layer(Target("cpu", "torch"))
    cache, x = c128.Cache(layer, 1, 8), torch.ones(2, layer.config.hidden_size).to(layer.sinks)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="has a tangent"):
        layer(forward_ad.make_dual(x, x), cache.extend([0], [2]), cache=cache)
