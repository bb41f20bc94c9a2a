"""The indexer's Hopper kernels compile and link. This takes nvcc, and no GPU."""

import pytest

from c128_inductor.kernels.common.sm90 import launch as sm90
from c128_inductor.kernels.indexer.scores import cuda as scores
from c128_inductor.kernels.indexer.shared.cuda import CHANNELS, defines
from c128_inductor.kernels.indexer.target import cuda as target
from c128_inductor.kernels.indexer.topk import cuda as topk
from c128_inductor.kernels.runtime.library import HOPPER
from tests.support.builds import assert_builds, first_fast, needs_nvcc

pytestmark = needs_nvcc


def each_build(sizes):
    cases = ((dtype, size) for dtype in sm90.DTYPES for size in reversed(sizes))
    return pytest.mark.parametrize(("dtype", "channels"), first_fast(*cases))


@pytest.mark.parametrize(
    ("dtype", "channels", "heads", "fp8"),
    first_fast(
        *(
            (d, c, h, f)
            for d in sm90.DTYPES
            for c, f in [(128, True), (128, False), (64, False)]
            for h in (32, 64)
        )
    ),
)
def test_the_selection_builds(dtype, channels, heads, fp8):
    assert_builds(topk, HOPPER, ["forward"], **topk.defines(dtype, channels, heads, fp8))


@each_build(CHANNELS)
def test_the_scores_build(dtype, channels):
    exports = ["forward", "backward"]
    assert_builds(scores, HOPPER, exports, **defines(dtype, channels))


@each_build(target.CHANNELS)
def test_the_target_builds(dtype, channels):
    assert_builds(target, HOPPER, ["forward"], **defines(dtype, channels))
