"""Finds the machine's CUDA toolkit, in the order in which TileLang does."""

import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
from pathlib import Path

OLDEST = (12, 5)  # for constant strings in inline PTX


@functools.cache
def why_missing() -> str | None:
    """Why there is no nvcc that we can use, or None if there is one."""
    if (nvcc := find_nvcc()) is None:
        return (
            "nvcc was not found in $CUDA_HOME/bin, on the PATH, among pip's packages or in "
            "/usr/local/cuda/bin. `pip install 'c128_inductor[nvcc]'` installs it"
        )
    if not version():
        return f"`{nvcc} --version` gives no version"
    if version() < OLDEST:
        return f"nvcc is {dotted(version())}, and {dotted(OLDEST)} or later is needed"
    if not shutil.which(compiler := os.environ.get("NVCC_CCBIN", "gcc")):
        return f"nvcc needs a C++ compiler, and {compiler} was not found"
    return None


@functools.cache
def version() -> tuple[int, ...]:
    """For example (13, 0, 88); empty if there is no nvcc that runs."""
    if (nvcc := find_nvcc()) is None:
        return ()
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    found = re.search(r"V(\d+)\.(\d+)\.(\d+)", banner.stdout)
    return tuple(map(int, found.groups())) if found else ()


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    packages = importlib.metadata.distributions(name="nvidia-cuda-nvcc")
    files = [file for package in packages for file in package.files or ()]
    of_pip = [os.path.dirname(file.locate()) for file in files if file.name == "nvcc"]
    places = [home and f"{home}/bin", os.environ.get("PATH"), *of_pip, "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(filter(None, places)))


def library_folder() -> Path:
    """Where pip's toolkit keeps the CUDA runtime. nvcc itself looks only in `lib64`."""
    return Path(str(find_nvcc())).resolve().parents[1] / "lib"


def dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))
