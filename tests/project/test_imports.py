"""Imports run one way. They are read from the sources, so those inside functions count too."""

import ast
import graphlib
import importlib.util

import pytest

from tests.support.harness import ROOT

PACKAGE = "c128_inductor"

# A part of the package may import itself and the parts on later lines.
ORDER = [
    {"__main__"},
    {"_build", "_self_check"},
    {"__init__"},
    {"hf", "distributed", "interop", "_explain", "_entry_point", "_package"},
    {"nn", "lowerings"},
    {"_functional"},
    {"_cache"},
    {"_batch"},
    {"_ops"},
    {"kernels"},
    {"_config"},
    {"_checks"},
    {"_compat", "_old_names"},
]
LINE = {part: line for line, parts in enumerate(ORDER) for part in parts}


def sources(folder, prefix):
    """Each module's name and path. A package is named `<package>.__init__`."""
    paths = sorted((ROOT / folder).rglob("*.py"))
    names = [".".join([prefix, *path.relative_to(ROOT / folder).parts])[:-3] for path in paths]
    return dict(zip(names, paths, strict=True))


MODULES = {
    **sources(PACKAGE, PACKAGE),
    **sources("kernels", f"{PACKAGE}.kernels"),
    **sources("lowerings", f"{PACKAGE}.lowerings"),
}
TESTS = sources("tests", "tests")


def imports(name, modules):
    """Those of `modules` that the module `name` imports."""
    found = set()
    for node in ast.walk(ast.parse(modules[name].read_text())):
        if isinstance(node, ast.Import):
            choices = [[alias.name] for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            source = importlib.util.resolve_name(relative, name.rpartition(".")[0])
            choices = [[f"{source}.{alias.name}", source] for alias in node.names]
        else:
            continue
        for choice in choices:  # `from a import b` imports the module `a.b`, or else only `a`
            spellings = [x + suffix for x in choice for suffix in ("", ".__init__")]
            found.update([x for x in spellings if x in modules][:1])
    return found - {name}


@pytest.fixture(scope="module")
def graph():
    return {name: imports(name, MODULES) for name in MODULES}


def part_of(name):
    return name.split(".")[1]


def may_import(part, other):
    if part == "lowerings" and other in ("_functional", "_cache", "_batch"):
        return False  # it sees only the ops in a graph
    return part == other or LINE[part] < LINE[other]


def test_every_import_points_down_the_order(graph):
    assert {part_of(name) for name in graph} == LINE.keys()
    assert f"{PACKAGE}.lowerings.backend" in graph[f"{PACKAGE}._explain"]  # it is in a function
    wrong = [
        f"{name} imports {other}"
        for name, others in graph.items()
        for other in others
        if not may_import(part_of(name), part_of(other))
    ]
    assert wrong == []


def test_there_is_no_import_cycle(graph):
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_kernels_has_no_init_which_would_shadow_the_hugging_face_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()


def test_no_test_file_or_conftest_is_imported():
    wrong = [
        f"{name} imports {other}"
        for name in TESTS
        for other in imports(name, TESTS)
        if other.rpartition(".")[2].startswith(("test_", "conftest"))
    ]
    assert wrong == []
