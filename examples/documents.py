"""The examples' training text, which is any files as bytes, and the folder for their results."""

import argparse
import random
import sysconfig
import tempfile
from pathlib import Path


def add_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        help="files or folders, read as bytes (default: the Python standard library)",
    )


def read_documents(parser: argparse.ArgumentParser, paths: list[Path]) -> list[bytes]:
    """Every file in `paths`, or the standard library's modules. A document needs two bytes."""
    files = [] if paths else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    try:
        for path in paths:
            files += sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
        documents = [document for document in map(Path.read_bytes, files) if len(document) >= 2]
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")
    if not documents:
        parser.error("found no file of two bytes or more to train on")
    return documents


def make_folder(parser: argparse.ArgumentParser, folder: Path) -> None:
    """`save_pretrained` only logs that its path is a file, and would do so after training."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        parser.error(f"--save cannot use {folder} as a folder: {error.strerror}")


def draw_stretches(documents: list[bytes], count: int, longest: int) -> list[bytes]:
    """Of random lengths, from random documents."""
    stretches = []
    for document in random.choices(documents, k=count):
        length = min(random.randint(2, longest), len(document))
        start = random.randint(0, len(document) - length)
        stretches.append(document[start : start + length])
    return stretches
