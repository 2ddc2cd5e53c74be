import re
import runpy

import pytest
import torch
import transformers

from tests.lowering.graphs import Fused, assert_as_eager
from tests.support import ROOT, run_python


@pytest.mark.parametrize("name", ["custom_variant", "document_mask", "pair_bias"])
def test_fuses_and_matches_eager(name):
    example = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))

    def inputs():
        torch.manual_seed(0)
        return example["make_inputs"](24)

    fused = Fused(example["attention"])
    assert_as_eager(fused, example["attention"], inputs, tolerance=1e-4)
    assert fused.is_fused


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("custom_variant.py", "1 of 1 fused"),
        ("document_mask.py", "1 of 1 fused"),
        ("pair_bias.py", "1 of 1 fused"),
        ("quickstart.py --random-weights --tokens 64", r"fused +6 +\d.\de-0[5-9]"),
        ("deploy/export_llama.py llama.pt2 --layers 1", "llama.pt2"),
    ],
)
def test_runs_as_a_script(command, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script, *args = command.split()
    settings = {"COMPILED_ATTN_FUSE": "always"} if "quickstart" in script else {}  # it is too short to gain
    assert re.search(expected, run_python(ROOT / "examples" / script, *args, **settings))


def test_paged_generation_gives_the_models_own_tokens():
    generate = runpy.run_path(str(ROOT / "examples" / "paged_generation.py"))["generate"]
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=32, vocab_size=99, initializer_range=0.5)
    model, prompts = transformers.GPT2LMHeadModel(config).eval(), [[5, 6, 7], list(range(20)), [1]]
    for prompt, text in zip(prompts, generate(model, prompts), strict=True):
        assert text[len(prompt) :] == model(torch.tensor([text[:-1]])).logits[0, len(prompt) - 1 :].argmax(-1).tolist()


def test_the_report_for_bugs():
    lines = dict(line.split(maxsplit=1) for line in run_python("-m", "compiled_attn").splitlines() if line)
    assert lines.keys() >= {"torch", "device", "torch.bfloat16", "hopper", "triton"}
    assert lines["reference"].startswith("ok") and lines["fusion"].endswith("where j <= i")
