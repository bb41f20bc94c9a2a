"""Small aids to writing TileLang."""

import functools
from collections.abc import Callable
from typing import Any

import tilelang.language as T
from tilelang import tvm


def method(function: Callable[..., Any]) -> Any:
    """A macro that takes `self`."""
    return functools.partialmethod(T.macro(function))


@T.macro
def call(name: str, *arguments: Any) -> None:
    """Call a function of `helpers.cuh`."""
    T.evaluate(T.call_extern("handle", name, *arguments))


def address_of(element: Any) -> Any:
    return T.access_ptr(element, "rw")


def named(name: str, buffer: Any) -> Any:
    """Name a buffer. TileLang finds some layouts by name, and names only a macro's variables."""
    return tvm.script.ir_builder.IRBuilder.name(name, buffer)


@T.macro
def in_register(value: Any) -> Any:
    """Compute `value` once. TileLang would copy a plain expression into each of its uses."""
    variable = T.alloc_var(value.dtype)
    variable = value
    return variable
