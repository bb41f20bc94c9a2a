"""The layer over a `DeviceMesh`, split by its heads or by the rows of its batch."""

import functools
import math
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from c128_inductor._batch.collectives import check_mesh
from c128_inductor._batch.slice import Slice
from c128_inductor.nn import CompressedAttention

__all__ = ["Slice", "context_parallel", "tensor_parallel"]

_Model = TypeVar("_Model", bound=nn.Module)

# The dimension along which each weight, submodule input and submodule output is sharded. Everything
# else is replicated on every rank.
_WEIGHTS = {"sinks": 0, "q_b_proj.weight": 0, "o_a_proj.weight": 0, "o_b_proj.weight": 1}
_INPUTS = {"o_a_proj": -2, "o_b_proj": -1}
_OUTPUTS = {"q_b_proj": -1, "o_a_proj": -2}
# Every head reads the outputs of these submodules, so their gradients are summed over the ranks.
_KEYS = ("kv_norm", "compressor.kv_norm")


def tensor_parallel(layer: _Model, mesh: DeviceMesh) -> _Model:
    """Split the heads, sinks and output groups of `layer`, or of each one in a model, in place.

    Its parameters become DTensors, with rank 0's values. Every rank gives it the same ordinary
    tensors, and gets the same result. Call this before `fully_shard`.
    """
    layers = _layers(layer, mesh)
    for each in layers:
        _check_apart(mesh, each._context_mesh)
        _check_splits(each, mesh.size())
    for each in layers:
        each._head_mesh = mesh
        for path, module in each.named_modules():
            _distribute(path, module, mesh)
    return layer


def context_parallel(layer: _Model, mesh: DeviceMesh) -> _Model:
    """Have `layer`, or each one in a model, take this rank's rows beside the whole batch's offsets.

    As under data parallelism, a rank's gradients of the parameters are those of its own rows: wrap
    the model in DDP or `fully_shard` over these ranks too.
    """
    layers = _layers(layer, mesh)
    for each in layers:
        _check_apart(mesh, each._head_mesh)
    for each in layers:
        each._context_mesh = mesh
    return layer


def _layers(model: nn.Module, mesh: DeviceMesh) -> list[CompressedAttention]:
    check_mesh(mesh)
    modules = model.modules() if isinstance(model, nn.Module) else []
    if layers := [module for module in modules if isinstance(module, CompressedAttention)]:
        return layers
    raise TypeError(f"layer must be or hold a CompressedAttention, got {type(model).__name__}")


def _check_apart(mesh: DeviceMesh, other: DeviceMesh | None) -> None:
    """The ranks that split the heads must hold the same rows."""
    shared = set() if other is None else set(mesh.mesh.tolist()) & set(other.mesh.tolist())
    if len(shared) > 1:
        raise ValueError(
            "the heads and the context must be split along two dimensions of a mesh, but both "
            f"meshes hold the ranks {sorted(shared)}"
        )


def _check_splits(layer: CompressedAttention, ranks: int) -> None:
    heads, groups = layer.config.num_attention_heads, layer.config.o_groups
    if (most := math.gcd(heads, groups)) % ranks:
        sizes = [size for size in range(1, most + 1) if most % size == 0]
        raise ValueError(
            f"the mesh must divide the {heads} heads and the {groups} output groups, as the sizes "
            f"{sizes} do, got {ranks}"
        )
    parameters = dict(layer.named_parameters())
    if any(isinstance(parameter, DTensor) for parameter in parameters.values()):
        raise ValueError("the layer is sharded already: call tensor_parallel once, and first")
    for name in _WEIGHTS:
        if name not in parameters or not parameters[name].is_floating_point():
            raise ValueError(f"{name} must be a plain weight to be split, with no adapter on it")


def _distribute(path: str, module: nn.Module, mesh: DeviceMesh) -> None:
    for name, parameter in list(module.named_parameters(recurse=False)):
        placements = _placements(_WEIGHTS.get(f"{path}.{name}" if path else name))
        split = distribute_tensor(parameter.detach(), mesh, placements)
        setattr(module, name, nn.Parameter(split, parameter.requires_grad))
    if "weight" in dict(module.named_parameters(recurse=False)):
        module.register_forward_pre_hook(functools.partial(_enter, mesh, path))
        module.register_forward_hook(functools.partial(_leave, mesh, path))


def _enter(mesh: DeviceMesh, path: str, module: nn.Module, inputs: Any) -> DTensor:
    return DTensor.from_local(inputs[0], mesh, _placements(_INPUTS.get(path)))


def _leave(mesh: DeviceMesh, path: str, module: nn.Module, inputs: Any, output: Any) -> Tensor:
    local = output.redistribute(mesh, _placements(_OUTPUTS.get(path))).to_local()
    if path in _KEYS:
        return DTensor.from_local(local, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
    return local


def _placements(dim: int | None) -> list[Any]:
    return [Replicate() if dim is None else Shard(dim)]
