"""An expression stays within its interval throughout a block, whatever it reads."""

import math
import random

import torch

from compiled_attn.variant.expression import KEY, QUERY, apply, constant, load, walk
from compiled_attn.variant.intervals import interval_of, is_one_sided
from compiled_attn.variant.primitives import PRIMITIVES, Kind
from compiled_attn.variant.spelling import evaluate

SIDE, LENGTH = 4, 32


def evaluated(root, tensors, known):
    def read(node, indices):
        tensor = tensors[node.value]
        return tensor[tuple(index.clamp(0, size - 1) for index, size in zip(indices, tensor.shape, strict=True))]

    return evaluate(root, known, read, torch.float32, torch.device("cpu"))


def by_block(root, tensors, length, side):
    """As a kernel evaluates an interval's end."""
    positions = torch.arange(length).view(-1, side)
    known = {QUERY: positions, KEY: positions}
    for node in (node for node in walk(root) if node.op in ("least", "most")):
        rows = evaluated(node.args[0], tensors, known)
        known[node] = (rows.amin if node.op == "least" else rows.amax)(1).unsqueeze(int(QUERY in node.sources))
    return evaluated(root, tensors, known).expand(len(positions), len(positions))


def random_nodes(draw):
    nodes = {kind: [load(slot, kind, (axis,)) for axis in (QUERY, KEY)] for slot, kind in enumerate(Kind)}
    nodes[Kind.INT] += [QUERY, KEY, QUERY - KEY, load(3, Kind.INT, (QUERY // 8, KEY // 2)), constant(3, Kind.INT)]
    nodes[Kind.FLOAT] += [constant(value, Kind.FLOAT) for value in (0, -math.inf, 2)]
    for op in draw.choices([*PRIMITIVES, *["add", "sub", "mul", "abs", "where", "le", "eq"] * 3], k=25):
        kinds, kind = draw.choice(list(PRIMITIVES[op].types.items()))
        args = [draw.choice(nodes[each]) for each in kinds]
        if op in ("floordiv", "mod"):
            args[1] = constant(draw.choice([-3, 5, 16]), Kind.INT)
        nodes[kind].append(apply(op, *args))
    return [node for same in nodes.values() for node in same if not is_one_sided(node)]


def test_random_expressions_stay_within_their_intervals():
    draw, positions, settled = random.Random(0), torch.arange(LENGTH), 0
    choices = (
        [False, True],
        [-3, 0, 1, 7, 2**40, 2**63 - 1, -(2**63)],
        [-1.5, 0, 2, 3e38, math.inf, -math.inf, math.nan],
    )
    for _ in range(300):
        tensors = [torch.tensor(draw.choices(x, k=LENGTH)).repeat_interleave(draw.choice([1, 3, 8])) for x in choices]
        tensors.append(torch.randint(3, (4, 16)))
        for node in random_nodes(draw):
            values = evaluated(node, tensors, {QUERY: positions[:, None], KEY: positions})
            ends = (by_block(end, tensors, LENGTH, SIDE) for end in interval_of(node))
            low, high = (end.repeat_interleave(SIDE, 0).repeat_interleave(SIDE, 1) for end in ends)
            assert (((low <= values) & (values <= high)) | (low.isnan() & high.isnan())).all(), node
            settled += (low == high).sum()
    assert settled > 300 * LENGTH**2
