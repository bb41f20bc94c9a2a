"""Every private PyTorch API that the package uses, except Inductor's, which `lowerings` holds."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._higher_order_ops.base_hop import BaseHOP
from torch._library.autograd import make_autograd_impl
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree
from torch.utils.weak import WeakTensorKeyDictionary

assert_async = torch._assert_async
assume = torch._check
real_tensors = unset_fake_temporarily  # a context that suspends any `FakeTensorMode`

_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
_dispatch_modes = torch._C._len_torch_dispatch_stack
_tracing_state = torch._C._get_tracing_state

_pooled_dims = WeakTensorKeyDictionary()

_STAND_INS = (torch.SymInt, torch.SymBool, FakeTensor, FunctionalTensor)
PLAIN_TENSORS = frozenset([Tensor, torch.nn.Parameter])
PLAIN_VALUES = frozenset([int, float, bool, str, type(None), torch.dtype])


def fail(kind: type[Exception], message: str) -> NoReturn:
    """Raise `kind`, also under `fullgraph=True`, where a traced `raise` becomes a Dynamo error."""
    if torch.compiler.is_dynamo_compiling():
        _raise_through_dynamo(kind, message)
    raise kind(message)


def _raise_through_dynamo(kind: type[Exception], message: str) -> None:
    """Dynamo runs a constant function while it traces, and does not wrap its AssertionError."""
    raise type(kind.__name__, (kind, AssertionError), {"__module__": "builtins"})(message)


# What `torch.compiler.assume_constant_result` does, without importing Dynamo.
_raise_through_dynamo._dynamo_marked_constant = True  # type: ignore[attr-defined]


def skip_when_outermost(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo starts no graph at `function`. Unlike `disable`, a graph under way still traces it."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def closure_of(function: Any) -> list[Any]:
    """The values that `function` closes over, in the order of their names."""
    values: list[Any] = []
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_read_traced_closure)
    return values or [cell.cell_contents for cell in function.__closure__]


def _read_traced_closure(context: Any) -> None:
    """Dynamo in torch 2.11 has no `__closure__` for a function that the traced code defined."""
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    function, values = (frame.symbolic_locals[name] for name in ("function", "values"))
    if cells := getattr(function, "closure", None):
        values.items.extend(frame.output.side_effects.load_cell(cell) for cell in cells.items)


def is_tracing_subgraph() -> bool:
    """Whether Dynamo is inside a region, such as a checkpoint, that may change no outer object."""
    return torch.compiler.is_dynamo_compiling() and _is_tracing_subgraph()


def escaping_subgraph(change: Callable[..., Any], *args: Any) -> None:
    """Change an outer object from inside such a region. The change must be made only once."""
    if is_tracing_subgraph():
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(change, *args)
    else:
        change(*args)


def is_traced_checkpoint(function: Any) -> bool:
    """Whether this is the op that Dynamo calls in place of `torch.utils.checkpoint.checkpoint`."""
    return bool(function.__name__ == "tag_activation_checkpoint")


def _is_tracing_subgraph() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not InstructionTranslator.current_tx().output.is_root_tracer()


_is_tracing_subgraph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def forbids_graph_breaks() -> bool:
    """Whether Dynamo is tracing with `fullgraph=True`, or under `error_on_graph_break`."""
    return torch.compiler.is_dynamo_compiling() and _forbids_graph_breaks()


def _forbids_graph_breaks() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    is_error = torch._dynamo.utils._get_error_on_graph_break()
    return InstructionTranslator.current_tx().one_graph or is_error


_forbids_graph_breaks._dynamo_marked_constant = True  # type: ignore[attr-defined]


def as_text(*numbers: Any) -> str:
    """Join numbers and names for an error message. A symbolic number shows its current value."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return ", ".join([x if isinstance(x, str) else f"{guard_scalar(x)}" for x in numbers])


def specialised(number: float) -> float:
    """The current value of a number that may be symbolic. Another value will compile again."""
    if not is_traced(number):
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def is_traced(value: object) -> bool:
    """Whether `value` may be symbolic. Under Dynamo any may, since they look like ordinary ones."""
    return is_dynamo_compiling() or isinstance(value, _STAND_INS)


def is_dynamic(size: int | torch.SymInt) -> bool:
    if not is_traced(size):
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(size)


def is_exporting() -> bool:
    """On torch 2.11 the public function is true under `torch.compile` too, and its flag is not."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def unknown_size() -> torch.SymInt:
    """A data-dependent size for a fake implementation.

    The public `new_dynamic_size` would cause a graph break, unless `fullgraph` is set.
    """
    from torch._library.fake_impl import allocate_size

    return allocate_size(torch.library.get_ctx()._shape_env)


def mark_any_rows(x: Tensor) -> None:
    """Have Dynamo assume nothing about the row count. It takes a merely dynamic one to exceed 1."""
    from torch._dynamo.decorators import mark_unbacked

    mark_unbacked(x, 0)


def expect_other_rows(x: Tensor) -> Tensor:
    """Mark the row count as dynamic, to save a recompile. It does not import Dynamo for that."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.maybe_mark_dynamic(x, 0)
    return x


def expect_same_columns(x: Tensor) -> Tensor:
    """Mark every size but the row count as a constant, even under `dynamic=True`."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.mark_static(x, list(range(1, x.dim())))
    return x


def at_fixed_address(x: Tensor) -> Tensor:
    """Let Inductor's CUDA graphs write to `x` in place, as they do to a module's buffers."""
    x._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
    return x


def expect_true(condition: bool | torch.SymBool) -> bool:
    """Test a condition on sizes. If tracing cannot decide it, the graph asserts it at run time."""
    if not is_dynamo_compiling() and not isinstance(condition, torch.SymBool):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if not guard_or_true(condition):
        return False
    assume(condition)
    return True


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of nested containers, and their structure."""
    return _pytree.tree_flatten(tree)


def before_flattening(kind: type, notify: Callable[[Any], None]) -> None:
    """Call `notify` with each `kind` that is taken apart, as an exported program's inputs are."""

    def notifying(function: Any) -> Callable[[Any], Any]:
        def flatten_node(value: Any) -> Any:
            notify(value)
            return function(value)

        return flatten_node

    node = _pytree.SUPPORTED_NODES[kind]
    _pytree.SUPPORTED_NODES[kind] = node._replace(
        flatten_fn=notifying(node.flatten_fn),
        flatten_with_keys_fn=notifying(node.flatten_with_keys_fn),
    )


def serialize_context(kind: type, save: Callable[[Any], Any], load: Callable[[Any], Any]) -> None:
    """Set how an exported program saves and loads the field names of a registered dataclass."""
    node = _pytree.SUPPORTED_SERIALIZED_TYPES[kind]
    _pytree.SUPPORTED_SERIALIZED_TYPES[kind] = node._replace(
        to_dumpable_context=save, from_dumpable_context=load
    )


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, tree)


def map_trees(function: Callable[..., Any], *trees: Any) -> Any:
    return _pytree.tree_map(function, *trees)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy all of them with one call, and on a GPU with one kernel."""
    torch._foreach_copy_([*targets], [*sources])


def clamp_each(targets: list[Tensor], lows: list[Tensor], highs: list[Tensor]) -> None:
    """Clamp all of them in place with two calls, and on a GPU with few kernels."""
    torch._foreach_clamp_max_(targets, highs)
    torch._foreach_clamp_min_(targets, lows)


def clone_each(integers: Sequence[Tensor]) -> Sequence[Tensor]:
    """Clone all of them with one call, and on a GPU with one kernel."""
    return torch._foreach_add([*integers], 0)


def current_stream(device: torch.device) -> int:
    """A number that tells a GPU's streams apart. The public function makes an object each time."""
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0


def runs_only_forward(module: torch.nn.Module) -> bool:
    """Whether calling it runs its class's `forward` and nothing else, if there is no backward."""
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return False
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def forward_pre_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values()]


def gather_rows(x: Tensor, ranks: int, group: str) -> Tensor:
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_gather_into_tensor(x, ranks, group))


def sum_and_scatter_rows(x: Tensor, ranks: int, group: str) -> Tensor:
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.reduce_scatter_tensor(x, "sum", ranks, group))


def version_of(x: Tensor) -> int:
    """How often `x`, or a view of the same memory, was changed in place."""
    return x._version


def base_of(x: Tensor) -> Tensor | None:
    return x._base


def known_compile_backends() -> dict[str, Any] | None:
    """Dynamo's entry points by name, or None while Dynamo is not imported."""
    registry = sys.modules.get("torch._dynamo.backends.registry")
    return None if registry is None else registry._BACKENDS


def define_op(
    name: str, function: Callable[..., Any], by_formula: Callable[..., Any], **options: Any
) -> Any:
    """`torch.library.custom_op` whose first call imports no Dynamo.

    The import takes seconds, and only hides `function` from a Dynamo that is already tracing.
    If an argument needs a derivative that PyTorch cannot take of such an op,
    `by_formula(its_name, *args)` runs instead.
    """
    definition = torch.library.custom_op(name, function, **options)
    implementations = definition._backend_fns
    hidden = implementations[None]

    def until_dynamo_is_imported(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        implementations[None] = hidden
        return hidden(*args, **kwargs)

    implementations[None] = until_dynamo_is_imported
    _divert_derivatives(definition, by_formula)
    return definition


def is_eager() -> bool:
    """Whether this code runs as it is written, with no compiler, tracer or dispatch mode."""
    return not (is_dynamo_compiling() or _frame_callback() or _dispatch_modes() or _tracing_state())


def is_under_func_grad() -> bool:
    """Whether eager code runs inside `torch.func.grad`, `vjp` or the like."""
    return _is_under("Grad")


def is_transformed() -> bool:
    """Whether this code runs inside a transform of `torch.func`, or with forward-mode AD."""
    return has_dual_level() or torch._C._are_functorch_transforms_active()


def of_all_samples(x: Tensor) -> Tensor:
    """Inside `vmap`, `x` with a dimension for the samples, so that the host can read it."""
    return torch.func.debug_unwrap(x) if _is_under("Vmap") else x


def anywhere(x: Tensor) -> bool:
    """Whether any element is true, in any sample of `vmap`."""
    return bool(of_all_samples(x).any())


def has_plain_values(x: Tensor) -> bool:
    """Whether `x` is neither traced nor different for each sample of `vmap`."""
    if is_traced(x):
        return False
    inner = torch.func.debug_unwrap(x) if torch._C._are_functorch_transforms_active() else x
    return inner.dim() == x.dim() and not is_traced(inner)


def _is_under(transform: str) -> bool:
    if is_dynamo_compiling():
        return False
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key().name == transform for level in levels)


def outside_transforms(function: Callable[..., Any]) -> Callable[..., Any]:
    """It gets plain tensors and no transform, which would forbid its writes to older tensors."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch._C._are_functorch_transforms_active():
            return function(*args, **kwargs)
        args, kwargs = map_tensors(torch.func.debug_unwrap, (args, kwargs))
        with torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack():
            return function(*args, **kwargs)

    return call


def dispatch_is_idle(arguments: Iterable[Any]) -> bool:
    """Whether the dispatcher would do nothing with an op's arguments but pass them to its kernel.

    That is so if no compiler, mode, transform, profiler, subclass or gradient has an interest.
    """
    core = torch._C
    if (
        not is_eager()
        or core._is_torch_function_mode_enabled()
        or core._are_functorch_transforms_active()
        or core._autograd._profiler_enabled()
        or has_dual_level()
    ):
        return False
    is_recording = torch.is_grad_enabled()
    for x in arguments:
        if (kind := type(x)) in PLAIN_VALUES:
            continue
        if kind not in PLAIN_TENSORS or not (x.is_cuda or x.is_cpu) or x.is_neg():
            return False
        if is_recording and x.requires_grad:
            return False
    return True


def has_dual_level() -> bool:
    """Whether any tensor can have a forward-mode tangent."""
    return forward_ad._current_level >= 0


def may_have_tangent(tree: Any) -> bool:
    """Inside `torch.func`, an outer transform's tangents do not show."""
    if not has_dual_level():
        return False
    tensors = [x for x in flatten(tree)[0] if isinstance(x, Tensor)]
    is_dual = any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    return is_dual or torch._C._are_functorch_transforms_active()


def _divert_derivatives(definition: Any, by_formula: Callable[..., Any]) -> None:
    """PyTorch silently takes a custom op's tangent to be zero, and `torch.func.grad` raises.

    Each level of nested transforms runs the op's autograd kernel, so a check there sees every
    derivative. A kernel for a device's own autograd key takes precedence over the general one.
    """
    overload = definition._opoverload
    names = [argument.name for argument in overload._schema.arguments]
    autograd_kernel = make_autograd_impl(overload, definition)

    def is_diverted(x: Any) -> bool:
        if not isinstance(x, Tensor):
            return False
        is_recorded = x.requires_grad and torch.is_grad_enabled()
        if is_recorded and torch._C._are_functorch_transforms_active():
            return True
        return has_dual_level() and forward_ad.unpack_dual(x).tangent is not None

    def checked(keyset: Any, *args: Any) -> Any:
        for name, x in zip(names, args, strict=False) if is_transformed() else ():
            if any(map(is_diverted, flatten(x)[0])):
                return by_formula(name, *args)
        return autograd_kernel(keyset, *args)

    for key in "AutogradCPU", "AutogradCUDA":
        definition._lib.impl(overload, checked, key, with_keyset=True)


def decompose_in_place(overload: Any) -> None:
    """Let a table of decompositions reach an op that mutates its arguments.

    Tracing consults the table after functionalisation, which by then has wrapped such an op.
    """

    def rule(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        from torch.fx.experimental import proxy_tensor

        older_table = getattr(proxy_tensor, "CURRENT_DECOMPOSITION_TABLE", {})  # torch 2.11's
        table = getattr(proxy_tensor.get_proxy_mode(), "decomposition_table", older_table)
        if op not in table:
            return mode.__torch_dispatch__(op, types, args, kwargs)
        with mode:
            return table[op](*args, **kwargs)

    torch.library.register_torch_dispatch(overload, FunctionalTensorMode, rule)


def mutated_arguments(schema: str) -> list[str]:
    return [x.name for x in torch._C.parse_schema(schema).arguments if x.is_write]


def schema_of(overload: Any) -> torch.FunctionSchema:
    return overload._schema


def op_name(function: Any) -> tuple[str, str]:
    """The namespace and the name of an op in `torch.ops`. Another function has no namespace."""
    function = getattr(function, "overloadpacket", function)
    namespace, _, name = getattr(function, "_qualified_op_name", function.__name__).rpartition("::")
    return namespace, name


def subgraph_caller(name: str, run: Callable[..., Any]) -> Callable[..., Any]:
    """A higher-order op `(function, x)`. Dynamo makes `function(x)` a subgraph, and its graph then
    calls `run(subgraph, x, *others)` with all that `function` closed over. Later tracing sees only
    what `run` does. `function` must use `x` before anything else, and `x` must have a static shape.
    """

    class Caller(BaseHOP):
        def __call__(self, *args: Any) -> Any:
            return run(*args)

    caller = Caller(name)
    caller._cacheable = True

    def call(function: Callable[..., Any], x: Tensor) -> Any:
        _allow_aliased_inputs(name)
        return caller(function, x)

    return call


def _allow_aliased_inputs(name: str) -> None:
    """Such as q, k and v that are views of one projection."""
    from torch._dynamo.variables import higher_order_ops as variables

    class Variable(variables.BaseHOPVariable):
        supports_aliasing = True

    variables._hop_name_to_variable_class.setdefault(name, Variable)


_allow_aliased_inputs._dynamo_marked_constant = True  # type: ignore[attr-defined]


def untraced(function: Callable[..., Any], /, *args: Any) -> Any:
    """Call `function`. After a graph break Dynamo would otherwise try to compile it."""
    return _disabled_call()(function, *args) if "torch._dynamo" in sys.modules else function(*args)


@functools.cache
def _disabled_call() -> Callable[..., Any]:
    return torch.compiler.disable(lambda function, *args: function(*args))


def function_modes() -> list[Any]:
    """The `TorchFunctionMode`s that this thread is in."""
    return torch.overrides._get_current_function_mode_stack()


def call_in_mode(mode: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` in a `TorchFunctionMode`. Unlike `with`, it compiles inside a checkpoint."""
    _undone_later(_push_mode, mode)
    try:
        return function(*args, **kwargs)
    finally:
        _undone_later(_pop_mode)


def call_outside_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with the innermost `TorchFunctionMode` set aside."""
    mode = _undone_later(_pop_mode)
    try:
        return function(*args, **kwargs)
    finally:
        _undone_later(_push_mode, mode)


def _push_mode(mode: Any) -> None:
    torch._C._push_on_torch_function_stack(mode)


def _pop_mode() -> Any:
    return torch._C._pop_torch_function_stack()


def _undone_later(change: Callable[..., Any], *args: Any) -> Any:
    """Dynamo forbids side effects in a checkpointed region, even those that the region undoes."""
    if not torch.compiler.is_dynamo_compiling():
        return change(*args)
    had_effects = _swap_region_has_effects(True)
    utils = torch._dynamo.utils
    result = utils._disable_side_effect_safety_checks_for_current_subtracer(change, *args)
    _swap_region_has_effects(had_effects)
    return result


def _swap_region_has_effects(has_effects: bool) -> bool:
    """A region that has effects returns every tensor that it makes, in case one escaped."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx().output.current_tracer
    before = tracer.traced_with_externally_visible_side_effects
    tracer.traced_with_externally_visible_side_effects = has_effects
    return before


_swap_region_has_effects._dynamo_marked_constant = True  # type: ignore[attr-defined]


def wrap_recomputations(wrapper: Callable[..., Any]) -> None:
    """Have the checkpoints that began since `wrapper` was last called recompute through it.

    It will be called as `wrapper(function, *args)`. PyTorch has no hook for this, so the
    checkpoints are found on the call stack.
    """
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not wrapper.__code__:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            variables = frame.f_locals
            if "ctx" in variables:  # the reentrant kind
                _wrap_once(variables["ctx"], "run_function", wrapper)
            elif "gen" in variables:
                _wrap_once(
                    variables["gen"].gi_frame.f_locals.get("new_frame"), "recompute_fn", wrapper
                )
        frame = frame.f_back


def _wrap_once(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    function = getattr(owner, name, None)
    if function is not None and getattr(function, "func", None) is not wrapper:
        setattr(owner, name, functools.partial(wrapper, function))


def encoder_blocks(layer: Any, mask: Tensor | None, is_causal: bool) -> list[Callable[..., Tensor]]:
    """The attention and the feed-forward halves of an `nn.TransformerEncoderLayer`."""
    return [lambda x: layer._sa_block(x, mask, None, is_causal=is_causal), layer._ff_block]


def ragged_dim(nested: Any) -> int:
    return nested._ragged_idx


def share_ragged_dim(offsets: Tensor, like: Any, ratio: int) -> None:
    """Give `offsets` the ragged dimension of all entries pooled from `like`'s at this ratio.

    PyTorch names a ragged dimension after its offsets tensor, and checkpointing refuses a
    recomputed tensor whose dimension has another name. Only the names are cached here, never the
    offsets, so nothing goes stale.
    """
    from torch.nested._internal.nested_tensor import _tensor_symint_registry, get_tensor_symint

    source = like.offsets() if like.lengths() is None else like.lengths()
    by_ratio = _pooled_dims.setdefault(source, {})
    _tensor_symint_registry[offsets] = by_ratio.setdefault(ratio, get_tensor_symint(offsets))


def known_lengths(nested: Any) -> list[Tensor | None]:
    """The shortest and the longest length, if cached. Each is the row count of an empty tensor."""
    return [nested._min_seqlen_tensor, nested._max_seqlen_tensor]


def nested_like(
    like: Any, values: Tensor, offsets: Tensor, lengths: Tensor | None, known: list[Tensor | None]
) -> Tensor:
    """A NestedTensor that views `values`.

    The public constructor fails inside an op, and takes the `known_lengths` only as Python ints.
    """
    return torch.ops.aten._nested_view_from_jagged(values, offsets, like, lengths, 1, *known)


def is_python_op(name: str) -> bool:
    """Whether `torch.library.custom_op` defined the op `namespace::name`."""
    return name in torch._library.custom_ops.OPDEFS
