import re
import runpy
import types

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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_continuous_batching_gives_the_tokens_of_generate(device):
    example = types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "continuous_batching.py")))
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=30, initializer_range=0.5)
    model = transformers.LlamaForCausalLM(config).eval().to(device)
    prompts = [torch.randint(3, 30, (length,)).tolist() for length in (3, 70, 1, 33, 16, 40)]
    requests, server = [example.Request(list(x), len(x) + 12) for x in prompts], example.Server(model, pages=9)
    server.caches.fill_(torch.nan)
    assert max(example.serve(server, requests)) > 1
    assert sum(len(request.pages) for request in requests) > 9 == len(server.free_pages)
    assert [x.tokens for x in requests] == [example.generated_alone(model, x, len(x) + 12) for x in prompts]


def test_the_report_for_bugs():
    lines = dict(line.split(maxsplit=1) for line in run_python("-m", "compiled_attn").splitlines() if line)
    assert lines.keys() >= {"torch", "device", "torch.bfloat16", "hopper", "triton"}
    assert lines["reference"].startswith("ok") and lines["fusion"].endswith("where j <= i")
