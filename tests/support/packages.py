"""Exports layers, and runs packages in a process that has nothing but PyTorch."""

import copy
import re
import zipfile

import torch
from torch.export import Dim

import c128_inductor as c128
from tests.support.accuracy import assert_accurate
from tests.support.harness import offsets_of, python, random_tokens

UNSEEN = [[1], [5], [60, 0, 67], [128], [700, 3, 90, 0, 129]]

# `aoti_load_package` wraps this loader, and first spends many seconds probing the CPU.
_RUN = """if True:
    import sys
    sys.modules.update(dict.fromkeys(["c128_inductor", "tvm_ffi", "tilelang", "triton"]))
    import torch
    package, batches, results = sys.argv[1:]
    model = torch._C._aoti.AOTIModelPackageLoader(package, "model", False, 1, -1)
    torch.save([model.run([*batch])[0] for batch in torch.load(batches)], results)"""


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def batch_of(lengths, target):
    return random_tokens(sum(lengths), target), offsets_of(lengths, target.device)


def export(model, target, strict=False):
    shapes = {0: Dim("tokens")}, {0: Dim("bounds")}
    example = batch_of([130, 5, 265], target)
    return torch.export.export(model, example, dynamic_shapes=shapes, strict=strict)


@torch.no_grad()
def assert_as_good_as_eager(results, layer, batches):
    double = copy.deepcopy(layer).double()
    with c128.use_backend("torch"):
        plain = torch.cat([layer(*batch) for batch in batches])
        exact = torch.cat([double(x.double(), offsets) for x, offsets in batches])
    assert_accurate({"y": torch.cat(results)}, {"y": plain}, {"y": exact})


def run_alone(package, batches):
    """The package's results, where this library and its compilers cannot be imported."""
    files = [f"{package}.{name}" for name in ("batches", "results")]
    torch.save(batches, files[0])
    process = python("-c", _RUN, package, *files)
    assert process.returncode == 0, process.stderr
    return torch.load(files[1])


def kernels_in(package):
    """The names of our CUDA libraries and Triton kernels in a package."""
    with zipfile.ZipFile(package) as archive:
        names = "\n".join(archive.namelist())
    return set(re.findall(r"/(\w+)-[0-9a-f]{16}\.(?:kernels|cubin)$", names, re.M))
