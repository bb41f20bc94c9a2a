"""No op has a forward-mode derivative, and none passes for zero, however transforms are nested."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import jacfwd

import c128_inductor as c128

Q, KV, APE, OFFSETS = torch.ones(4, 2, 4), torch.ones(4, 4), torch.ones(2, 4), torch.tensor([0, 4])
WEIGHTS, LISTS = Q[..., 0], torch.zeros(4, 1, dtype=torch.int32)
LENGTH, SLOT = torch.tensor([4]), torch.tensor([0])
PREFILL = c128.plan_prefill(LENGTH, LENGTH, SLOT, num_tokens=4, ratio=2)
DECODE = c128.plan_decode(LENGTH, SLOT, ratio=2)

# Each takes a tensor like KV.
FUNCTIONS = {
    "compress": lambda x: c128.compress(KV, x, APE, offsets=OFFSETS),
    "attention": lambda x: c128.compressed_attention(Q, x, offsets=OFFSETS),
    "composite": lambda x: torch.ops.c128.compressed_attention(Q, x, offsets=OFFSETS)[0],
    "jagged": lambda x: c128.jagged_attention(Q, Q[:, :1], x[:, None], offsets=OFFSETS),
    "loss": lambda x: c128.indexer_loss(
        Q, x, WEIGHTS, LISTS, Q, KV, WEIGHTS, ratio=2, offsets=OFFSETS
    ),
    "prefill": lambda x: c128.compress_prefill(torch.ones(1, 2, 4), x, APE[:, :2], *PREFILL),
    "decode": lambda x: c128.compress_decode(torch.ones(1, 2, 4), x[:1], APE[:, :2], DECODE),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_tangent_of_an_outer_transform_is_refused(name):
    def scaled(x, factor):
        return FUNCTIONS[name](x).sum() * factor

    with pytest.raises(NotImplementedError, match="has a tangent"):
        jacfwd(jacfwd(scaled, argnums=1))(KV, torch.ones(()))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_dual_tensor_is_refused(name):
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="has a tangent"):
        FUNCTIONS[name](forward_ad.make_dual(KV, KV))


@pytest.mark.parametrize("name", ["compress", "attention", "jagged", "loss"])
def test_a_tangent_of_the_gradient_is_refused(name):
    y = FUNCTIONS[name](x := KV.clone().requires_grad_())
    with (
        forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match=r"grad_\w+ has a tangent"),
    ):
        torch.autograd.grad(y, x, forward_ad.make_dual(torch.ones_like(y), torch.ones_like(y)))


def test_an_op_that_no_tangent_reaches_is_a_constant():
    curvature = jacfwd(jacfwd(lambda t: t**2 * FUNCTIONS["attention"](KV).sum()))(torch.ones(()))
    torch.testing.assert_close(curvature, 2 * FUNCTIONS["attention"](KV).sum())
