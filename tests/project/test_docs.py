"""The manual's examples run, its links resolve, and its reference agrees with the code."""

import inspect
import operator
import re

import pytest
import torch

import c128_inductor as c128
from tests.support.harness import ROOT

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
USERS_PAGES = sorted([*DOCS.glob("guide/*.md"), *DOCS.glob("reference/*.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

# What torchrun sets, for a single process. Port 0 is any free one.
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks_of(page, *languages):
    return [code for kind, code in FENCE.findall(page.read_text("utf-8")) if kind in languages]


def prose_of(page):
    return FENCE.sub("", page.read_text("utf-8"))


def scripts():
    """A page's examples form one script."""
    for page in USERS_PAGES:
        if script := "\n".join(blocks_of(page, "python", "py")):
            marks = [pytest.mark.slow] if page.stem == "export" else []
            marks += [pytest.mark.gpu] if "torch.cuda" in script else []
            yield pytest.param(script, id=name_of(page), marks=marks)


@pytest.mark.parametrize("script", list(scripts()))
def test_the_examples_of_a_page_run(script, monkeypatch):
    if "import transformers" in script:
        pytest.importorskip("transformers")
    for name, value in ONE_RANK.items():
        monkeypatch.setenv(name, value)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        exec(script, {})


def anchors_of(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each relative link."""
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_relative_link_and_anchor_resolves():
    broken = [
        f"{name_of(page)} links to {target}#{anchor}"
        for page in PAGES
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links_of(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_the_index_lists_exactly_the_public_names():
    pytest.importorskip("transformers")
    public = c128.__all__ + [
        f"{module}.{name}"
        for module in ("nn", "hf", "distributed", "interop")
        for name in getattr(c128, module).__all__
    ]
    index = prose_of(DOCS / "reference" / "README.md")
    assert sorted(re.findall(r"^\| \[`c128\.([\w.]+)`\]", index, re.MULTILINE)) == sorted(public)


def signature_of(name):
    """As the reference prints it, without annotations or `self`."""
    parameters = inspect.signature(operator.attrgetter(name)(c128)).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def test_the_signatures_in_the_reference_are_those_of_the_code():
    blocks = [block for page in DOCS.glob("reference/*.md") for block in blocks_of(page, "text")]
    printed = re.sub(r"\n +", " ", "".join(blocks)).splitlines()
    assert printed
    assert printed == [signature_of(line.partition("(")[0]) for line in printed]
