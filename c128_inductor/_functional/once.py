"""Lets an eager call skip the checks that arguments with the same metadata have already passed.

A function that is given to this module may read only what `_signature` holds of its arguments: a
tensor's shape, dtype and device, a batch's row count and device, and a plain value. What depends on
anything else, such as autocast, is checked outside it. Only a pass is remembered, so
an error always comes from the check itself.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any

from c128_inductor._batch.batch import Batch
from c128_inductor._batch.forms import Packed
from c128_inductor._compat import PLAIN_TENSORS, PLAIN_VALUES, is_eager

_MOST_SIGNATURES = 1024

# For each signature that has passed, how many of its arguments the function returned.
_passed: dict[Hashable, int] = {}


def check_once(check: Callable[..., None], *arguments: Any) -> None:
    """`check(*arguments)`."""
    signature = _signature(check, arguments)
    if signature is None or signature not in _passed:
        check(*arguments)
        _remember(signature, 0)


def pack_once(pack: Callable[..., Any], offsets: Any, *arguments: Any) -> Any:
    """`pack(offsets, *arguments)`, which returns the form and then its first arguments, packed.

    Beside a `Batch` they are packed already, so all that `pack` does is check them.
    """
    signature = _signature(pack, (offsets, *arguments)) if isinstance(offsets, Batch) else None
    if signature is None:
        return pack(offsets, *arguments)
    if (count := _passed.get(signature)) is not None:
        return Packed(offsets), *arguments[:count]
    form, *packed = pack(offsets, *arguments)
    if all(map(operator.is_, packed, arguments)):
        _remember(signature, len(packed))
    return form, *packed


def _signature(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Hashable | None:
    """None if the call is traced, or if some argument is of another kind."""
    if not is_eager():
        return None
    parts: list[Any] = [function]
    for x in arguments:
        if (kind := type(x)) in PLAIN_VALUES:
            parts += kind, x  # since `1 == 1.0 == True`
        elif kind in PLAIN_TENSORS and not x.is_nested:
            parts += x.shape, x.dtype, x.device
        elif isinstance(x, Batch) and type(rows := x.rows) is int:
            parts += kind, rows, x.offsets.device
        else:
            return None
    return tuple(parts)


def _remember(signature: Hashable | None, count: int) -> None:
    """Each access to the dict is atomic, and a lost item only means that a check runs again."""
    if signature is not None:
        if len(_passed) >= _MOST_SIGNATURES:
            _passed.clear()
        _passed[signature] = count
