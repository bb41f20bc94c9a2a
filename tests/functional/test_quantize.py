"""`fake_quantize`."""

import math

import pytest
import torch

import c128_inductor as c128
from c128_inductor.kernels.common import fp8
from tests.support.harness import offsets_of

FORMATS = "fp8", "mxfp4", "nvfp4"
E4M3 = torch.arange(127, dtype=torch.uint8).view(fp8.FP8).double()
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def nearest(x, values):
    """A tie goes to the value of even index."""
    distances = (x.abs().unsqueeze(-1) - values).abs()
    is_nearest = distances == distances.amin(-1, keepdim=True)
    return values[(is_nearest * (2 - torch.arange(len(values)) % 2)).argmax(-1)].copysign(x)


def defined(x, format, block_size):
    def rounded(block):
        m = block.abs().amax(-1, keepdim=True)
        if format == "nvfp4":
            scale = nearest(m.clamp(min=6 * 2**-9) / 6, E4M3)
        else:
            least, largest = (1e-4, 448) if format == "fp8" else (6 * 2**-126, 6)
            scale = (m.clamp(min=least) / largest).log2().ceil().exp2()
        return nearest(block / scale, E4M3 if format == "fp8" else E2M1) * scale

    return torch.cat([*map(rounded, x.double().split(block_size, -1))], -1).to(x.dtype)


def samples(dtype):
    """Rows of many sizes. Those with few bits are full of ties."""
    x = torch.cat([torch.randn(60, 72), torch.randint(-48, 49, (60, 72)) / 8])
    x = x * 2.0 ** torch.randint(-20, 8, (120, 1))
    x[0], x[1] = 0.0, -0.0
    return x.to(dtype)


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert ours.signbit().equal(theirs.signbit())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_it_follows_its_definition(format, dtype):
    x = samples(dtype)
    for block_size in 1, 16, 32, 72, 100:
        assert_identical(c128.fake_quantize(x, format, block_size), defined(x, format, block_size))


def test_compiled_code_gives_the_same_bits_and_a_straight_gradient(device):
    def every_format(x):
        return torch.stack([c128.fake_quantize(x, format, 8) for format in FORMATS])

    x = samples(torch.bfloat16)
    leaf = x.to(device).requires_grad_()
    results = torch.compile(every_format, fullgraph=True)(leaf)
    assert_identical(results.cpu(), torch.stack([defined(x, format, 8) for format in FORMATS]))
    assert torch.autograd.grad(results.sum(), leaf)[0].eq(len(FORMATS)).all()


@pytest.mark.parametrize("format", FORMATS)
def test_it_equals_nemo_automodels(format):
    nemo = pytest.importorskip("nemo_automodel.components.models.deepseek_v41.quantization")
    for x in samples(torch.float32), samples(torch.bfloat16):
        expected = nemo.quantize_cache(x, format=format, block_size=16)
        assert_identical(c128.fake_quantize(x, format, 16), expected)


def test_fp8_is_the_indexers_rounding():
    x = samples(torch.bfloat16)
    assert_identical(c128.fake_quantize(x, "fp8", x.shape[1]), fp8.rounded(x))


def test_nvfp4_saturates():
    assert c128.fake_quantize(torch.tensor([1e6, -448.0]), "nvfp4", 2).tolist() == [2688, -448]


@pytest.mark.parametrize("format", FORMATS)
def test_only_a_block_that_is_not_finite_becomes_nan(format):
    x = torch.tensor([1, math.inf, 1, 3, math.nan, 1])
    assert c128.fake_quantize(x, format, 2).isnan().tolist() == [1, 1, 0, 0, 1, 1]


def test_a_batch_may_be_jagged_or_empty():
    x = torch.randn(7, 2, 32)
    jagged = torch.nested.nested_tensor_from_jagged(x, offsets_of([3, 4], "cpu"))
    result = c128.fake_quantize(jagged, "mxfp4", 32)
    assert result.shape == jagged.shape
    assert_identical(result.values(), defined(x, "mxfp4", 32))
    for empty in x[:0], x[..., :0]:
        assert c128.fake_quantize(empty, "fp8", 32).shape == empty.shape


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(4).int(), "fp8", 4), TypeError, "x must have dtype"),
        ((torch.ones(()), "fp8", 4), ValueError, "x must have a last dimension"),
        ((torch.ones(4), "int4", 4), ValueError, "one of fp8, mxfp4, nvfp4, got 'int4'"),
        ((torch.ones(4), fp8.FP8, 4), TypeError, "format must be a str, got dtype"),
        ((torch.ones(4), "fp8", 0), ValueError, "block_size must be at least 1, got 0"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        c128.fake_quantize(*arguments)


def test_the_gradient_passes_through_a_decomposed_program_that_keeps_detach():
    class Rounds(torch.nn.Module):
        def forward(self, x):
            return c128.fake_quantize(x, "fp8", 16)

    table = torch.export.default_decompositions()
    table.update(c128.decompositions())
    del table[torch.ops.aten.detach.default]
    x = torch.randn(3, 32, requires_grad=True)
    torch.export.export(Rounds(), (x,)).run_decompositions(table).module()(x).sum().backward()
    assert x.grad.eq(1).all()
