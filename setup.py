"""Lists the packages. The rest is in pyproject.toml.

`kernels/` and `lowerings/` are taken from where they lie, because a ZIP of the repository or a
clone on Windows has no links to them.
"""

from setuptools import find_namespace_packages, setup

PACKAGE, LINKED = "c128_inductor", ("kernels", "lowerings")


def packages_in(folder: str) -> list[str]:
    return find_namespace_packages(include=[folder, f"{folder}.*"], exclude=["*.__pycache__"])


linked = [f"{PACKAGE}.{name}" for folder in LINKED for name in packages_in(folder)]
setup(
    packages=sorted({*packages_in(PACKAGE), *linked}),
    package_dir={PACKAGE: PACKAGE} | {f"{PACKAGE}.{folder}": folder for folder in LINKED},
)
