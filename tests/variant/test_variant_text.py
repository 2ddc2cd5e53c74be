"""A variant's text arrives inside files, so any text must end quickly in a refusal or in harmless source."""

import random
import re
import time

import pytest
import torch

from compiled_attn.ops import core
from compiled_attn.ops.core import signature
from compiled_attn.problem.call import Call
from compiled_attn.variant.derivative import gradient
from compiled_attn.variant.expression import SCORE
from compiled_attn.variant.primitives import PRIMITIVES, Kind
from compiled_attn.variant.readable import readable
from compiled_attn.variant.spelling import CudaPrinter, TritonPrinter
from compiled_attn.variant.text import MAX_NODES
from compiled_attn.variant.variant import Variant

LEAVES = {
    Kind.FLOAT: [
        "score",
        "score",
        "scalar:float:0",
        *(f"constant:float:{x}" for x in (0, 1, -1e9, "-inf", "nan", 1e300)),
    ],
    Kind.INT: ["i", "j", "head", "scalar:int:0", *(f"constant:int:{x}" for x in (0, 1, -3, 2**63 - 1, -(2**63)))],
    Kind.BOOL: ["constant:bool:1", "constant:bool:0"],
}
PAYLOADS = [
    "payload",
    '"',
    "'",
    "\\",
    "\n",
    "\0",
    "*/",
    "{0}",
    ";",
    "-1",
    "9" * 30,
    "٣",
    "é",
    ":",
    ",",
    " ",
    "1e999",
    "_",
]


def random_text(generator, count):
    """Well typed, and with a float at its end."""
    words, by_kind = ["score", "i", "constant:bool:1"], {Kind.FLOAT: [0], Kind.INT: [1], Kind.BOOL: [2]}

    def references(kinds):
        return ",".join(str(generator.choice(by_kind[kind][-4:])) for kind in kinds)

    while len(words) < count or by_kind[Kind.FLOAT][-1] != len(words) - 1:
        kind, roll = generator.choice(list(Kind)), generator.random()
        if roll < 0.25:
            word = generator.choice(LEAVES[kind])
        elif roll < 0.3:
            word = f"load:{kind.value}:{list(Kind).index(kind)}:{references([Kind.INT] * 2)}"
        else:
            op = generator.choice([*PRIMITIVES, "where", "where", "add"])
            kinds, kind = generator.choice(list(PRIMITIVES[op].types.items()))
            word = f"{op}:{references(kinds)}"
        by_kind[kind].append(len(words))
        words.append(word)
    return " ".join(["v1", *words])


def generated_source(variant):
    roots = variant.mixed_score, variant.clear_score, gradient(variant.shown_score, SCORE), *(variant.masking or ())
    printers = TritonPrinter(), CudaPrinter({}, ())
    return [line for printer in printers for root in roots if root is not None for line in printer.body(root)]


def test_mutated_text_is_refused_or_leaves_no_trace_in_the_source():
    generator, accepted = random.Random(0), 0
    for _ in range(3000):
        text = random_text(generator, generator.randint(4, 30))
        for _ in range(generator.choice([0, 1, 1, 3])):
            at = generator.randrange(len(text) + 1)
            text = text[:at] + generator.choice([*PAYLOADS, ""]) + text[at + generator.choice([0, 1, 5]) :]
        try:
            variant = Variant.parse(text)
        except ValueError as error:
            assert str(error).startswith("variant") and len(str(error)) < 400, text
            continue
        accepted += 1
        assert re.fullmatch(r"[a-z0-9_:,.+ -]+", variant.text), text
        for line in generated_source(variant):
            assert re.fullmatch(r"[\w .,;:?!&|<>=+*/()\[\]-]+", re.sub(r"'(-?inf|nan)'", "", line), re.ASCII), text
            assert "payload" not in line and "*/" not in line, text
    assert 500 < accepted < 2500


def chain(start, link, end):
    """`link` and `end` take the positions of the last node before them."""
    words = start.split()
    while len(words) < MAX_NODES - 8:
        words.append(link.format(len(words) - 1))
    return " ".join(["v1", *words, *end.format(*range(len(words) - 1, len(words) + 4)).split()])


BAND = "score constant:float:-inf i j"
DEEP = {
    "sums": chain("score", "add:{0},{0}", ""),
    "functions": chain("score", "tanh:{0}", ""),
    "masks": chain(f"{BAND} eq:2,3 tanh:0", "where:4,{0},1", ""),
    "alternatives": chain(f"{BAND} eq:2,3", "or:{0},{0}", "not:{0} where:{1},0,1"),
    "conjunctions": chain(f"{BAND} le:3,2", "and:{0},{0}", "where:{0},0,1"),
    "doubled indices": chain(BAND, "add:{0},{0}", "le:{0},2 where:{1},0,1"),
    "squared indices": chain(BAND, "mul:{0},{0}", "le:{0},2 where:{1},0,1"),
    "squared constants": chain("score constant:int:3", "mul:{0},{0}", "to_float:{0} add:0,{1}"),
    "gathers": chain(BAND, "load:int:0:{0},{0}", "to_float:{0} add:0,{1}"),
}


@pytest.mark.parametrize("name", DEEP)
def test_the_deepest_text_takes_no_long_time(name):
    start = time.process_time()
    variant = Variant.parse(DEEP[name])
    assert generated_source(variant) and len(readable(variant.score, {"tensor0": "x"})) <= 400
    assert time.process_time() - start < 2


MALFORMED = ["", "v1", "v1 i", "v1 x", "v1 score add:0,1", "v1 score i add:0,1", "v1 score exit:0", "v1 score neg:-1"]
HUGE = {"nodes": "v1" + " score" * 10**6, "word": "v1 constant:int:" + "9" * 10**6, "version": "v" + "1" * 10**6}


@pytest.mark.parametrize("text", [*MALFORMED, *HUGE.values()], ids=[*MALFORMED, *HUGE])
def test_malformed_or_huge_text_is_refused_briefly(text):
    with pytest.raises(ValueError, match=r"^variant.{,150}$"):
        Variant.parse(text)


@pytest.mark.parametrize(
    "text",
    ["v1 score scalar:float:5 add:0,1", "v1 score j load:float:0:1 add:0,2", "v1 score j load:float:99:1 add:0,2"],
)
def test_an_operand_that_was_not_given_is_refused(text):
    inputs = Call(*torch.randn(3, 1, 4, 8), None, None, None, [], [], [], 1.0, 0.0, False, text)
    with pytest.raises(ValueError, match=r"not given|got None"):
        core.attention_forward(*signature.flatten(inputs))
