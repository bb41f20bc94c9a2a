"""Every CUDA kernel compiles and links. This takes nvcc, and no GPU."""

import pytest
import torch

from c128_inductor.kernels.attention.compressed import cuda as attention
from c128_inductor.kernels.attention.decode import cuda as decode
from c128_inductor.kernels.attention.shared import cuda as hopper
from c128_inductor.kernels.attention.sparse import cuda as sparse
from c128_inductor.kernels.common.sm90 import launch as sm90
from c128_inductor.kernels.compressor.compress import cuda as compress
from c128_inductor.kernels.compressor.paged import cuda as paged
from c128_inductor.kernels.planning.plan import cuda as plan
from c128_inductor.kernels.runtime.library import HOPPER
from tests.support.builds import assert_builds, first_fast, needs_nvcc

pytestmark = needs_nvcc

AMPERE = "80"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize(("arch",), first_fast([HOPPER], [AMPERE]))
def test_the_planner_builds(arch):
    assert_builds(plan, arch, ["plan"])


@pytest.mark.parametrize(
    ("arch", "ratio", "dtype", "ape_dtype", "out_dtype"),
    first_fast(
        (HOPPER, 128, BF16, FP32, BF16),
        (HOPPER, 128, FP32, FP32, FP32),
        (HOPPER, 128, FP16, FP16, FP32),
        (HOPPER, 1, FP32, FP32, FP16),
        (HOPPER, 37, FP16, FP32, BF16),
        (HOPPER, 4096, BF16, BF16, BF16),
        (AMPERE, 128, BF16, BF16, BF16),
    ),
)
def test_the_compressor_builds(arch, ratio, dtype, ape_dtype, out_dtype):
    defines = compress.defines(ratio, False, 512, dtype, ape_dtype, out_dtype)
    assert_builds(compress, arch, ["forward", "backward"], **defines)


@pytest.mark.parametrize(
    ("arch", "ratio", "channels", "dtype"),
    first_fast(
        (HOPPER, 4, 512, BF16),
        (HOPPER, 4, 192, FP32),
        (HOPPER, 128, 512, FP16),
        (AMPERE, 3, 128, FP32),
    ),
)
def test_the_compressor_builds_with_overlap(arch, ratio, channels, dtype):
    defines = compress.defines(ratio, True, channels, dtype, FP32, dtype)
    assert_builds(compress, arch, ["forward", "backward"], **defines)


@pytest.mark.parametrize(
    ("arch", "ratio", "overlap", "buffer_dtype", "dtype", "out_dtype"),
    first_fast(
        (HOPPER, 128, False, BF16, BF16, BF16),
        (HOPPER, 128, False, FP32, FP32, FP32),
        (HOPPER, 4, True, FP32, BF16, FP16),
        (HOPPER, 4, False, BF16, BF16, BF16),
        (HOPPER, 37, False, FP16, FP32, BF16),
        (AMPERE, 128, True, FP16, FP16, FP32),
    ),
)
def test_the_paged_compressor_builds(arch, ratio, overlap, buffer_dtype, dtype, out_dtype):
    defines = paged.defines(ratio, overlap, buffer_dtype, dtype, FP32, out_dtype)
    assert_builds(paged, arch, ["prefill", "decode"], **defines)


HEADS = [(dtype, size) for dtype in sm90.DTYPES for size in sm90.CHANNELS[::-1]]


@pytest.mark.parametrize(
    ("dtype", "channels", "listed"),
    first_fast(*((*head, listed) for head in HEADS for listed in (True, False))),
)
def test_attention_builds(dtype, channels, listed):
    defines = hopper.defines(dtype, channels, listed)
    assert_builds(attention, HOPPER, ["forward", "backward"], **defines)


@pytest.mark.parametrize(
    ("dtype", "channels", "value_dim"),
    first_fast(*((dtype, *widths) for dtype in sm90.DTYPES for widths in sparse.WIDTHS[::-1])),
)
def test_sparse_attention_builds_with_its_products_pipelined(dtype, channels, value_dim):
    library = sparse.library_for(dtype, channels, value_dim).build(HOPPER)
    report = library.with_suffix(".log").read_text()
    assert "grad_listed" in report
    assert "serialized" not in report


@pytest.mark.parametrize(
    ("dtype", "channels", "pool_dtype"),
    first_fast(*((*head, stored) for head in HEADS for stored in (torch.uint8, head[0]))),
)
def test_decode_attention_builds(dtype, channels, pool_dtype):
    assert_builds(decode, HOPPER, ["forward"], **decode.defines(dtype, channels, pool_dtype))
