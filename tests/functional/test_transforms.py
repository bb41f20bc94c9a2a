"""`torch.func.grad` gives autograd's gradients, and what it cannot give is refused."""

from functools import partial

import pytest
import torch
from torch.func import grad, jacrev, vmap

import c128_inductor as c128
from tests.support.harness import offsets_of

FUNCTIONS = {
    "compress": lambda q, kv, o: c128.compress(kv, kv, kv[:2], offsets=o),
    "attention": lambda q, kv, o: c128.compressed_attention(q, kv, offsets=o),
    "jagged": lambda q, kv, o: c128.jagged_attention(q, q, q, offsets=o, causal=True),
    "sparse": lambda q, kv, o: c128.sparse_attention(q, kv, o.new_zeros(9, 1), offsets=o),
}


def loss_of(name):
    return lambda q, kv: FUNCTIONS[name](q, kv, offsets_of([5, 4], "cpu")).square().sum()


def inputs():
    return torch.randn(9, 2, 8, dtype=torch.float64), torch.randn(9, 8, dtype=torch.float64)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_gradient_is_autograds(name):
    leaves = [x.requires_grad_() for x in inputs()]
    expected = torch.autograd.grad(loss_of(name)(*leaves), leaves, materialize_grads=True)
    found = grad(loss_of(name), argnums=(0, 1))(*(x.detach() for x in leaves))
    assert any(x.any() for x in expected)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_gives_each_samples_gradient(name):
    samples, gradient = [inputs() for _ in range(3)], grad(loss_of(name), argnums=(0, 1))
    found = vmap(gradient)(*map(torch.stack, zip(*samples, strict=True)))
    for number, sample in enumerate(samples):
        torch.testing.assert_close([x[number] for x in found], gradient(*sample))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jacrev_gives_autograds_jacobian(name):
    def function(q, kv):
        return FUNCTIONS[name](q, kv, offsets_of([5, 4], "cpu")).flatten()[::17]

    expected = torch.autograd.functional.jacobian(function, given := inputs())
    torch.testing.assert_close(jacrev(function, argnums=(0, 1))(*given), expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_sample_of_vmap_may_have_its_own_offsets(name):
    (q, kv), offsets = inputs(), torch.tensor([[0, 5, 9], [0, 2, 7]])
    gradient = grad(lambda *x: FUNCTIONS[name](*x).square().sum(), argnums=(0, 1))
    found = vmap(gradient, (None, None, 0))(q, kv, offsets)
    for number, own in enumerate(offsets):
        torch.testing.assert_close([x[number] for x in found], gradient(q, kv, own))


def test_a_tensor_that_a_mod_reads_gets_its_gradient():
    def loss(slopes, q):
        biased = lambda score, b, h, i, j: score + slopes[h] * j  # noqa: E731
        return c128.jagged_attention(q, q, q, score_mod=biased).sum()

    slopes, q = torch.ones(2, requires_grad=True), torch.randn(1, 9, 2, 8)
    (expected,) = torch.autograd.grad(loss(slopes, q), slopes)
    torch.testing.assert_close(grad(loss)(slopes.detach(), q), expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_compiled_transform_gives_the_same_gradient(name):
    gradient, given = grad(loss_of(name), argnums=(0, 1)), inputs()
    compiled = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*given), gradient(*given))


def test_a_mod_that_needs_no_gradient_runs_inside_grad():
    q = torch.randn(1, 9, 2, 8)
    attend = partial(c128.jagged_attention, q, q, q, softcap=3.0)
    torch.testing.assert_close(grad(lambda x: (x * attend()).sum())(q), attend())
