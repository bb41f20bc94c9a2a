"""Traces one op's launcher: its ATen ops join the graph, and each launch becomes a `call`."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from c128_inductor.kernels.runtime.library import Library
from c128_inductor.kernels.runtime.recording import RECORDER, Pass
from c128_inductor.lowerings.package import cuda
from c128_inductor.lowerings.package.source import Source, Variable

# The files that a package gains, by name: a cubin, or a library that is yet to be built.
Files = dict[str, bytes | Library]


class Recorder(TorchFunctionMode):
    """`results` are the op's, and `mutated` the inputs that it updates in place."""

    def __init__(self, files: Files, results: list[Tensor], mutated: list[Tensor]) -> None:
        super().__init__()
        self.files, self.device = files, [*results, *mutated][0].device
        self.writable = {id(x): x for x in (*results, *mutated)}
        self.results = results
        self.source: Source | None = None  # while a call is being written

    def run(self, launcher: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        token = RECORDER.set(self)
        try:
            with self:
                launcher(*args, **kwargs)
        finally:
            RECORDER.reset(token)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Notes what a kernel may write: a new tensor, and any view or copy of a writable one."""
        if function is Tensor.data_ptr:
            return 0  # a launcher only tests its alignment, which `call` provides
        result = function(*args, **kwargs or {})
        is_new = any(word in function.__name__ for word in ("empty", "zeros"))
        if isinstance(result, Tensor) and (is_new or (args and id(args[0]) in self.writable)):
            self.writable[id(result)] = result
        return result

    def functions_of(self, library: Library) -> Any:
        library = cuda.packaged(library)
        digest = hashlib.sha256(repr(library.defines).encode()).hexdigest()[:16]
        file = f"{library.name}-{digest}.kernels"  # PyTorch would take a `.so` for the model
        self.files[file] = library

        def call(function: str, *arguments: Any) -> None:
            with self._call() as source:
                if self.results:  # the launchers skip an empty batch, but tracing never sees one
                    size = source.integer(sum(x.numel() for x in self.results))
                    source.lines.append(f"if ({size} == 0) return;")
                cuda.write_call(source, file, function, arguments)

        return _Functions(call)

    def launch(
        self,
        kernel: Any,
        grid: Sequence[int] | Callable[[Any], Sequence[int]],
        configs: Sequence[Any],
        arguments: Sequence[Any],
        options: dict[str, Any],
    ) -> None:
        from c128_inductor.lowerings.package import triton  # PyTorch for the CPU has no Triton

        compiled, config = triton.compile_first(kernel, configs, self.device, arguments, options)
        cubin = compiled.asm["cubin"]
        file = f"{compiled.name.strip('_')}-{hashlib.sha256(cubin).hexdigest()[:16]}.cubin"
        self.files[file] = cubin
        programs = grid(config) if callable(grid) else grid
        with self._call() as source:
            triton.write_launch(source, file, compiled, programs, arguments)

    def passes(self, rows: int, step: int) -> Iterator[Pass]:
        with self._call() as source:
            end, stride = source.integer(rows), source.integer(step)
            source.lines.append(f"for (int64_t start = 0; start < {end}; start += {stride}) {{")
            source.lines.append(f"const int64_t stop = std::min<int64_t>(start + {stride}, {end});")
            yield Pass(Variable("start"), Variable("stop"), Variable("stop - start"))
            source.lines.append("}")

    @contextlib.contextmanager
    def _call(self) -> Iterator[Source]:
        """The launches within a loop join that loop's call."""
        if self.source is not None:
            yield self.source
            return
        self.source = Source(self.writable)
        yield self.source
        self.source.trace()
        self.source = None


class _Functions:
    """`functions.name(*arguments)` is `call(name, *arguments)`."""

    def __init__(self, call: Callable[..., None]) -> None:
        self._call = call

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: self._call(name, *arguments)
