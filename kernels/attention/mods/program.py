"""What the mods compute for one pair of a query and a key.

An op takes it as a string, so graphs, their caches and exported programs hold it. The string is
JSON: a version, a list of instructions `[op, dtype, operands, value]` whose operands are the
numbers of earlier instructions, and the numbers of the results. It is checked when it is read.
"""

import functools
import json
from typing import Any, NamedTuple

from c128_inductor.kernels.attention.mods.nodes import (
    BOOL,
    COMPARISONS,
    DTYPES,
    ELEMENTWISE,
    FLOAT,
    INT32,
    INT64,
    Node,
    constant,
    in_order,
)

VERSION = 1

# The scaled dot product, the sequence's number, the query head, and the two tokens' positions.
INPUTS = {"score": FLOAT, "b": INT32, "h": INT32, "q_idx": INT32, "kv_idx": INT32}


class Program(NamedTuple):
    logit: Node
    mask: Node  # whether the query sees the key
    keep: Node  # dropout's factor for the weight, which has no gradient

    def dumps(self) -> str:
        """Equal expressions are stored once."""
        numbers, by_text, instructions = dict[Node, int](), dict[str, int](), list[Any]()
        for node in in_order(self):
            instruction = node.op, node.dtype, [numbers[x] for x in node.operands], node.value
            numbers[node] = by_text.setdefault(repr(instruction), len(instructions))
            if numbers[node] == len(instructions):
                instructions.append(instruction)
        results = [numbers[x] for x in self]
        stored = {"version": VERSION, "instructions": instructions, "results": results}
        return json.dumps(stored, separators=(",", ":"))


@functools.lru_cache(maxsize=256)
def loads(text: str) -> Program:
    try:
        stored = json.loads(text)
        if stored["version"] != VERSION:
            raise ValueError(
                f"it has version {stored['version']}, and this release reads {VERSION}"
            )
        nodes = list[Node]()
        for op, dtype, operands, value in stored["instructions"]:
            nodes.append(_checked(Node(op, dtype, *(nodes[i] for i in operands), value=value)))
        program = Program(*(nodes[i] for i in stored["results"]))
        if [x.dtype for x in program] != [FLOAT, BOOL, FLOAT]:
            raise ValueError("its results have the wrong dtypes")
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"mods is not a valid program: {error}") from error
    return program


def _checked(node: Node) -> Node:
    """Source code is generated from a node, so every part of it must be from a closed list."""
    op, dtype, value, given = node.op, node.dtype, node.value, [x.dtype for x in node.operands]
    if dtype not in DTYPES:
        raise ValueError(f"there is no dtype {dtype!r}")
    if op == "constant":
        return constant(value, dtype)
    if op == "input":
        is_valid = INPUTS.get(value) == dtype and not given
    elif op == "load":
        is_valid = type(value) is int and value >= 0 and set(given) <= {INT32, INT64}
    elif op == "cast":
        is_valid = len(given) == 1
    elif op == "where":
        is_valid = given == [BOOL, dtype, dtype]
    elif op in ELEMENTWISE:
        count, dtypes = ELEMENTWISE[op]
        is_valid = given == given[:1] * count and given[0] in dtypes
        is_valid = is_valid and dtype == (BOOL if op in COMPARISONS else given[0])
    else:
        raise ValueError(f"there is no op {op!r}")
    if not is_valid:
        raise ValueError(f"{op} has the wrong operands")
    return node
