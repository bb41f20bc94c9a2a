"""Has AOTInductor compile a program's graph, and adds our kernels' files to its package."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch._inductor import aot_compile
from torch._inductor.package import package_aoti

from c128_inductor.kernels.runtime.library import Library, arch_of
from c128_inductor.lowerings.package.inline import Inliner

_OPTIONS = {
    "aot_inductor.package": True,
    "triton.autotune_at_compile_time": True,  # or else Inductor runs the graph in Python first
}


def build(program: torch.export.ExportedProgram, path: str) -> None:
    module, inliner = program.module(check_guards=False), Inliner()
    inliner.rewrite(module)
    with torch.no_grad():
        files: Any = aot_compile(module, *program.example_inputs, options=dict(_OPTIONS))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:

        def write(name: str, content: bytes | Library) -> str:
            if isinstance(content, Library):
                content = content.build(arch_of(inliner.device)).read_bytes()
            Path(folder, name).write_bytes(content)
            return str(Path(folder, name))

        package_aoti(path, [*files, *pool.map(write, inliner.files, inliner.files.values())])
