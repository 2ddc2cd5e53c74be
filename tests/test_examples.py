import runpy

import pytest
import torch
from graphs import Fused, assert_as_eager
from support import ROOT


@pytest.mark.parametrize("name", ["custom_variant", "document_mask", "pair_bias"])
def test_fuses_and_matches_eager(name):
    example = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))

    def inputs():
        torch.manual_seed(0)
        return example["make_inputs"](24)

    fused = Fused(example["attention"])
    assert_as_eager(fused, example["attention"], inputs, tolerance=1e-4)
    assert fused.is_fused
