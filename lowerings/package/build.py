"""Has AOTInductor compile a program's graph, and adds our kernels' files to its package."""

import json
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._inductor import aot_compile
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.package import package_aoti

from c128_inductor._compat import is_python_op
from c128_inductor.kernels.runtime.library import Library, arch_of
from c128_inductor.lowerings.package.inline import Inliner

_OPTIONS = {
    "aot_inductor.package": True,
    "aot_inductor.check_lowerbound": False,  # which is 2 for any dynamic size
    "triton.autotune_at_compile_time": True,  # or else Inductor runs the graph in Python first
}
_generate_checks = CppWrapperCpu.generate_input_output_runtime_checks


def _check_inputs_by_default(wrapper: Any) -> None:
    """A model compares its inputs with the example only if AOTI_RUNTIME_CHECK_INPUTS is set, and
    otherwise misreads any other dtype or layout. This has the unset variable read as 1."""
    wrapper.prefix.writeline('#define getenv(name) (getenv(name) ? getenv(name) : "1")')
    _generate_checks(wrapper)
    wrapper.prefix.writeline("#undef getenv")


def _ops_called(files: list[Any]) -> set[str]:
    """The ops that the compiled model looks up in the dispatcher when it is loaded."""
    lists = [json.loads(Path(x).read_text()) for x in files if str(x).endswith(".wrapper.json")]
    return {entry["node"]["target"] for listed in lists for entry in listed["nodes"]}


def build(program: torch.export.ExportedProgram, path: str) -> None:
    module, inliner = program.module(check_guards=False), Inliner()
    inliner.rewrite(module)
    checks = "generate_input_output_runtime_checks"
    with torch.no_grad(), mock.patch.object(CppWrapperCpu, checks, _check_inputs_by_default):
        files: Any = aot_compile(module, *program.example_inputs, options=dict(_OPTIONS))
    if names := sorted(filter(is_python_op, _ops_called(files))):
        warnings.warn(
            f"the package calls {', '.join(names)}, so it loads only in a Python process that "
            "has registered them. A transformers model's experts need no such op after "
            'model.set_experts_implementation("batched_mm")',
            stacklevel=3,
        )
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:

        def write(name: str, content: bytes | Library) -> str:
            if isinstance(content, Library):
                content = content.build(arch_of(inliner.device)).read_bytes()
            Path(folder, name).write_bytes(content)
            return str(Path(folder, name))

        package_aoti(path, [*files, *pool.map(write, inliner.files, inliner.files.values())])
