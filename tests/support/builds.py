"""Builds a CUDA kernel without a GPU."""

import pytest

from c128_inductor.kernels.runtime import nvcc, tilelang_host, toolkit

_WHY_NO_NVCC = nvcc.why_unsupported() or toolkit.why_missing()
needs_nvcc = pytest.mark.skipif(bool(_WHY_NO_NVCC), reason=str(_WHY_NO_NVCC))


def why_no_tilelang():
    return _WHY_NO_NVCC or tilelang_host.why_unavailable()


def source_of(library):
    """The CUDA code of a TileLang library."""
    return library.build().with_suffix(".log").read_text()


def first_fast(*cases):
    return [
        pytest.param(*case, marks=[pytest.mark.slow] if i else [], id="-".join(map(str, case)))
        for i, case in enumerate(cases)
    ]


def assert_builds(kernel, arch, exports, **defines):
    import tvm_ffi

    library = nvcc.library(kernel.SOURCE, **defines).build(arch)
    assert f"for 'sm_{arch}'" in library.with_suffix(".log").read_text()
    module = tvm_ffi.load_module(library)
    assert [name for name in exports if module.implements_function(name)] == exports
