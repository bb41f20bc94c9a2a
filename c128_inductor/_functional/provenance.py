"""Remembers the settings that a tensor was made with, so that a mismatch can be refused.

Neither entries nor plans show their ratio in their shape. The settings are kept in a Python
attribute, so checking them costs no work on the device. A copy of the tensor has none.
"""

from typing import Any

from torch import Tensor

from c128_inductor._compat import is_traced, version_of


def record_settings(x: Tensor, **settings: int | bool) -> Tensor:
    x._c128_settings = settings, _version(x)  # type: ignore[attr-defined]
    return x


def settings_of(x: Tensor) -> dict[str, Any]:
    """The recorded settings, or none if there are none or `x` has been overwritten since."""
    if not hasattr(x, "_c128_settings"):
        return {}
    settings, version = x._c128_settings
    current = _version(x)
    return settings if current is None or version is None or current == version else {}


def _version(x: Tensor) -> int | None:
    """None where writes to `x` are not counted."""
    return None if is_traced(x) or x.is_inference() else version_of(x)
