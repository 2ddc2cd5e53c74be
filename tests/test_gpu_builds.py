"""Both GPU back ends, compiled for real with or without a GPU."""

import json
from pathlib import Path

import pytest
from support import run_python

EVERYTHING = "fill+bias+alibi+softcap+window+chunks+dropout+sinks"


def build(*args):
    reports = [
        json.loads(line) for line in run_python(Path(__file__).with_name("compile_for_gpu.py"), *args).splitlines()
    ]
    assert reports
    for report in reports:
        assert report["shared"] <= report["limit"], report
    return reports


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_hopper_neither_spills_nor_serialises(dim):
    cases = "plain", "causal", "chunks", "causal+softcap", "causal+dropout", "causal+alibi+sinks"
    assert [x for x in build("hopper", "sm90", "bfloat16", dim, *cases) if x["stack"] or x["warnings"]] == []


def test_hopper_spills_little_for_dense_operands():
    """Their loads, one per score, are all in flight at once."""
    reports = build("hopper", "sm90", "float16", 128, "mask", "fill", "bias")
    assert [x for x in reports if x["stack"] > 128 or x["warnings"]] == []


def test_hopper_takes_every_option_at_once():
    build("hopper", "sm90", "float16", 128, EVERYTHING)


@pytest.mark.parametrize("dim", [64, 128])
def test_triton_spills_only_in_the_key_gradient(dim):
    """That kernel holds two accumulators, and the tiles that spill a little are its fastest."""
    for report in build("triton", "sm90", "bfloat16", dim, "causal"):
        assert report["stack"] <= (256 if report["name"].endswith("key_gradient") else 0), report


@pytest.mark.parametrize(
    ("arch", "dtype", "dim", "case"),
    [
        ("sm90", "float16", 64, EVERYTHING),
        ("sm90", "bfloat16", 256, "fill+bias"),
        ("sm90", "float32", 128, "mask"),
        ("sm86", "bfloat16", 128, "mask+bias"),
        ("sm86", "float32", 256, "causal"),
        ("gfx942", "float16", 256, "causal+softcap+dropout"),
    ],
)
def test_triton_fits_in_shared_memory(arch, dtype, dim, case):
    build("triton", arch, dtype, dim, case)
