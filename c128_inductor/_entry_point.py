"""Lets Dynamo find the "c128" backend where the package is imported without being installed.

Registering a backend would import Dynamo and Inductor. So this offers the entry point of
`pyproject.toml` as an installation would, through the standard hook for finding distributions.
"""

import sys
from importlib.metadata import Distribution, DistributionFinder, EntryPoint, entry_points
from typing import Any, NoReturn

from c128_inductor._compat import known_compile_backends

ENTRY_POINT = EntryPoint("c128", "c128_inductor.lowerings.backend:backend", "torch_dynamo_backends")

_NAME = "c128_inductor_checkout"
_FILES = {
    "METADATA": f"Name: {_NAME}\nVersion: 0\n",
    "entry_points.txt": f"[{ENTRY_POINT.group}]\n{ENTRY_POINT.name} = {ENTRY_POINT.value}\n",
}


class _Checkout(Distribution):
    def read_text(self, filename: str) -> str | None:
        return _FILES.get(filename)

    def locate_file(self, path: Any) -> NoReturn:
        raise FileNotFoundError(f"{_NAME} holds an entry point and no files, so not {path}")


class _Finder(DistributionFinder):
    def find_spec(self, *_: Any) -> None:
        """This finder offers a distribution, and no modules."""

    def find_distributions(self, context: Any = None) -> list[Distribution]:
        """Answer only a general search, and none by name or in given folders."""
        is_general = context is None or (context.name is None and context.path is sys.path)
        return [_Checkout()] if is_general else []


if (known := known_compile_backends()) is not None:  # Dynamo may have read the entry points
    known.setdefault(ENTRY_POINT.name, ENTRY_POINT)
elif not entry_points(group=ENTRY_POINT.group, name=ENTRY_POINT.name):
    sys.meta_path.append(_Finder())
