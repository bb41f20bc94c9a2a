"""Builds a CUDA kernel without a GPU."""

import pytest

from c128_inductor.kernels.runtime import nvcc


def first_fast(*cases):
    return [
        pytest.param(*case, marks=[pytest.mark.slow] if i else [], id="-".join(map(str, case)))
        for i, case in enumerate(cases)
    ]


def assert_builds(kernel, arch, exports, **defines):
    import tvm_ffi

    library = nvcc.build(kernel.SOURCE, arch, **defines)
    assert f"for 'sm_{arch}'" in library.with_suffix(".log").read_text()
    module = tvm_ffi.load_module(library)
    assert [name for name in exports if module.implements_function(name)] == exports
