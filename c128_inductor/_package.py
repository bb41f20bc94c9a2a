"""An AOTInductor package that needs only PyTorch."""

import os
from pathlib import Path

import torch


def package(program: torch.export.ExportedProgram, path: str | os.PathLike[str]) -> str:
    """Compile `program` with AOTInductor into the file `path`, which ends in `.pt2`, and return it.

    The package runs wherever PyTorch or libtorch does, without this library. For a GPU it holds our
    CUDA kernels, or else our Triton kernels, and an op that neither serves raises ValueError. For
    the CPU it holds the ops' formulas.
    """
    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(f"program must come from torch.export.export, got {type(program).__name__}")
    if program.example_inputs is None:
        raise ValueError("program must have its example_inputs, got None")
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
    path = os.fspath(path)
    if not path.endswith(".pt2") or not Path(path).parent.is_dir() or Path(path).is_dir():
        raise ValueError(f"path must name a .pt2 file in a folder that exists, got {path!r}")
    from c128_inductor.lowerings.package.build import build  # this imports Inductor

    build(program, path)
    return path
