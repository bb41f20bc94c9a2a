"""Triton kernels without a GPU: run by the interpreter, or compiled for a card and not run.

In both, the public functions take CPU tensors and the `triton` backend is forced. TRITON_INTERPRET
is not used: it is read at import, so it would reach every other test of the process.
"""

import contextlib
import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import c128_inductor as c128
from c128_inductor.kernels.runtime import backends
from tests.support.targets import GPUS, pretending_to_be

triton = pytest.importorskip("triton")
tl = triton.language
interpreter = pytest.importorskip("triton.runtime.interpreter")
jit = pytest.importorskip("triton.runtime.jit")

# For `parametrize`. A compile takes seconds, so `make test` takes only the smallest card.
ARCHITECTURES = [pytest.param(x, marks=[] if x == "sm_86" else [pytest.mark.slow]) for x in GPUS]


@contextlib.contextmanager
def _standing_in_for(gpu, run):
    with (
        mock.patch.dict(backends.BACKENDS, triton="cpu"),
        pretending_to_be(gpu),
        mock.patch.object(jit.JITFunction, "run", run),
        c128.use_backend("triton"),
    ):
        yield


@contextlib.contextmanager
def interpreted(gpu=GPUS["sm_86"]):
    """Run kernels in the interpreter, each with its first config, and stricter than a card would.

    `new_empty` gives NaN or huge integers. An access outside the kernel's tensors fails, and so
    does one program's access to what another one stores.
    """
    empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        x = empty(*args, **kwargs)
        return x.fill_(torch.nan if x.is_floating_point() else torch.iinfo(x.dtype).max)

    with _standing_in_for(gpu, _interpret), mock.patch.object(torch.Tensor, "new_empty", poisoned):
        yield


@dataclass(frozen=True)
class Compiled:
    """A launch. `registers` and `spilled` bytes are those of a thread."""

    name: str
    key: str
    options: dict
    shared_memory: int
    registers: int
    spilled: int
    ptx: str


@contextlib.contextmanager
def compiled_for(architecture):
    """Yield a list that gains a `Compiled` for each launch. Results are left unwritten.

    A config that exceeds the card's shared memory is refused, as the driver would refuse it.
    """
    gpu, launches, run = GPUS[architecture], [], jit.JITFunction.run
    target = triton.backends.compiler.GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: None,
        get_current_target=lambda: target,
    )

    def compile_only(function, *args, grid, warmup, **options):
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:])
        kernel = run(function, *args, grid=grid, warmup=True, **options)
        if (shared := kernel.metadata.shared) > gpu.shared_memory:
            raise triton.OutOfResources(shared, gpu.shared_memory, "shared memory")
        usage = shared, *_registers_and_stack(kernel.asm["cubin"])
        launches.append(Compiled(kernel.name, kernel.hash, options, *usage, kernel.asm["ptx"]))
        return kernel

    with (
        _standing_in_for(gpu, compile_only),
        mock.patch.object(jit, "driver", SimpleNamespace(active=driver)),
    ):
        yield launches


@functools.cache
def _registers_and_stack(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.check_output(command, text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups()))


@functools.cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _interpret(kernel, *args, grid, warmup, debug=False, **kwargs):
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    memory, builder = _Memory(given.values()), interpreter.interpreter_builder
    arguments = {
        p.name: given[p.name] if p.is_constexpr else interpreter._implicit_cvt(given[p.name])
        for p in kernel.params
        if p.name in given
    }
    grid = (*grid, 1, 1)[:3]
    builder.set_grid_dim(*grid)
    with _language(kernel, memory, debug), np.errstate(all="ignore"):
        for index in np.ndindex(grid):
            memory.program += 1
            builder.set_grid_idx(*index)
            kernel(**arguments)


@contextlib.contextmanager
def _language(kernel, memory, debug):
    """`triton.language` on NumPy, mended where the interpreter differs from a card."""

    def call(function, *args, **kwargs):
        return _rewritten(function.fn)(*args, **kwargs)

    def device_assert(condition, message):
        assert not debug or condition.handle.data.all(), message

    builder = interpreter.interpreter_builder
    mended = {
        "binary_op": _binary_op,
        "cast_impl": _cast,
        "create_dot": _dot,
        "create_masked_load": memory.load,
        "create_masked_store": memory.store,
    }
    mended = {name: functools.partial(f, getattr(builder, name)) for name, f in mended.items()}
    with contextlib.ExitStack() as stack:
        for function in kernel.fn, tl.zeros.fn:  # Triton's own functions import it by another name
            stack.callback(interpreter._patch_lang(function).restore)
        for patch in (
            mock.patch.multiple(builder, **mended),
            mock.patch.object(jit.JITFunction, "__call__", call),
            mock.patch.object(tl, "device_assert", device_assert),
            # Triton 3.6 calls `int` on an array of one element, which NumPy 2.4 refuses.
            mock.patch.object(tl.tensor, "__index__", lambda x: int(x.handle.data.item())),
        ):
            stack.enter_context(patch)
        yield


def _widened(x):
    """The interpreter holds bf16 as uint16, and would compute with those integers."""
    if x.dtype.scalar != tl.bfloat16:
        return x
    return interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _binary_op(binary_op, a, b, op):
    """The interpreter gives a comparison's result the type of its operands, so a scalar one turns
    into int32 when it is broadcast. Triton 3.9 refuses that as a mask. The compiler makes int1."""
    result = binary_op(a, b, op)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _cast(cast, x, dtype):
    """Rounds to the nearest bf16, where the interpreter would truncate."""
    if dtype.scalar != tl.bfloat16:
        return cast(_widened(x), dtype)
    rounded = torch.from_numpy(np.array(_widened(x).data, np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _dot(dot, a, b, total, precision, *rest):
    assert a.dtype.scalar != tl.float32 or precision.name != "TF32", "a card would round to tf32"
    return dot(_widened(a), _widened(b), total, precision, *rest)


class _Memory:
    """The storages of a launch, and the last programs to read and to write each address."""

    def __init__(self, arguments):
        leaves = torch.utils._pytree.tree_leaves(list(arguments))
        storages = [x.untyped_storage() for x in leaves if isinstance(x, torch.Tensor)]
        self.users = {x.data_ptr(): np.zeros((2, x.nbytes()), np.int32) for x in storages}
        self.program = 0

    def load(self, load, pointers, mask, *rest):
        self._touch(pointers, mask, writes=False)
        return load(pointers, mask, *rest)

    def store(self, store, pointers, values, mask, *rest):
        self._touch(pointers, mask, writes=True)
        return store(pointers, values, mask, *rest)

    def _touch(self, pointers, mask, writes):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not addresses.size:
            return
        start = max((x for x in self.users if x <= addresses.min()), default=None)
        inside = start is not None and addresses.max() < start + self.users[start].shape[1]
        assert inside, "an access lies outside the kernel's tensors"
        (readers, writers), offsets = self.users[start], (addresses - start).astype(np.int64)
        for users in (readers, writers) if writes else (writers,):
            others = users[offsets]
            assert ((others == 0) | (others == self.program)).all(), "two programs race"
        (writers if writes else readers)[offsets] = self.program
