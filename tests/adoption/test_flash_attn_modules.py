"""After `install()`, flash-attn imports as ours. It cannot be undone, so each test has a process of its own."""

import textwrap
from pathlib import Path

import pytest

from tests.support import run_python

HERE = Path(__file__).parent
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def run_source(source, **environment):
    assert run_python("-c", textwrap.dedent(source) + "print('end')", **environment).endswith("end\n")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_transformers_trains_and_generates(device):
    printed = run_python("-m", "compiled_attn", HERE / "transformers_program.py", device, **OFFLINE)
    assert "passed 2" in printed and "passed 3" in printed


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_flash_back_ends_of_diffusers(device):
    pytest.importorskip("diffusers")
    printed = run_python("-m", "compiled_attn", HERE / "diffusers_program.py", device, **OFFLINE)
    assert printed.count("passed") == 5


def test_libraries_find_it_even_if_they_looked_before():
    run_source("""
        import importlib.metadata as metadata, importlib.util, pickle, sys
        from transformers.utils import import_utils as probes
        import compiled_attn

        def is_found():
            return probes.is_flash_attn_2_available(), probes.is_flash_attn_3_available()

        probes.is_torch_cuda_available = lambda: True
        if importlib.util.find_spec("flash_attn") is None:
            assert not is_found()[0] and "flash_attn" not in metadata.packages_distributions()
            compiled_attn.install()
            assert importlib.util.find_spec("flash_attn.cute") is None  # which Inductor would use
            assert not probes.is_flash_attn_4_available()
        compiled_attn.install()
        finders = list(sys.meta_path)
        compiled_attn.install()
        assert sys.meta_path == finders and is_found() == (True, True)
        assert metadata.packages_distributions()["flash_attn_interface"][0] == "flash-attn-3"
        assert "compiled_attn's own" in metadata.metadata("Flash_Attn")["Summary"]
        assert not list(metadata.distributions(path=[compiled_attn.__path__[0]]))
        assert metadata.entry_points(group="console_scripts")

        import flash_attn, flash_attn_interface
        from flash_attn.bert_padding import pad_input
        from flash_attn.layers.rotary import RotaryEmbedding
        from flash_attn.ops.triton.rotary import apply_rotary
        from flash_attn_2_cuda import varlen_bwd
        from flash_attn_3.flash_attn_interface import _flash_attn_forward, flash_attn_func

        assert flash_attn.__version__ == metadata.version("flash-attn")
        assert flash_attn.flash_attn_func is compiled_attn.flash_attn.flash_attn_func
        assert flash_attn_func is flash_attn_interface.flash_attn_func is not flash_attn.flash_attn_func
        for ours in (pad_input, RotaryEmbedding, flash_attn.flash_attn_interface.flash_attn_gpu.fwd, flash_attn_func):
            assert ours.__module__.startswith("compiled_attn.") and pickle.loads(pickle.dumps(ours)) is ours

        import torch

        def attend(x):
            from flash_attn import flash_attn_qkvpacked_func  # as a model may, while it is traced

            out = flash_attn.flash_attn_func(x, x, x, causal=True) + flash_attn_interface.flash_attn_func(x, x, x, 0.5)
            return out + flash_attn_qkvpacked_func(torch.stack([x] * 3, 2))

        x = torch.randn(1, 5, 2, 8)
        torch.testing.assert_close(torch.compile(attend, backend="eager", fullgraph=True)(x), attend(x))
    """)


def test_beside_a_real_flash_attn(tmp_path):
    functions = "def _flash_attn_forward(): return 'real'\ndef flash_attn_func(): return _flash_attn_forward()\n"
    files = {
        "flash_attn-2.7.4.dist-info/METADATA": "Name: flash-attn\nVersion: 2.7.4\n",
        "flash_attn/__init__.py": "from flash_attn.flash_attn_interface import flash_attn_func",
        "flash_attn/flash_attn_interface.py": functions + "extra = 'real'",
        "flash_attn/bert_padding.py": "raise ImportError('built for another torch')",
        "flash_attn/layers/__init__.py": "",
        "flash_attn/layers/patch_embed.py": "extra = 'real'",
        "flash_attn/losses/cross_entropy.py": "from flash_attn import flash_attn_func",
        "flash_attn/ops/triton/rotary.py": "apply_rotary = 'real'",
        "flash_attn_interface.py": functions,
    }
    write(tmp_path, files)
    run_source(f"""
        import importlib.metadata, sys
        sys.path.insert(0, {str(tmp_path)!r})
        import flash_attn_interface as early
        from flash_attn_interface import flash_attn_func as held
        import compiled_attn
        compiled_attn.install()

        import flash_attn.bert_padding, flash_attn.layers.patch_embed, flash_attn.layers.rotary
        from flash_attn import flash_attn_interface as interface
        from flash_attn.losses.cross_entropy import flash_attn_func
        from flash_attn.ops.triton.rotary import apply_rotary
        from compiled_attn.diagnostics.machine import installed_version

        assert held() == interface.extra == flash_attn.layers.patch_embed.extra == apply_rotary == "real"
        assert (importlib.metadata.version("flash-attn"), installed_version("flash-attn")) == ("2.8.0", "2.7.4")
        for ours in (
            early.flash_attn_func, flash_attn_func, interface._flash_attn_forward, flash_attn.bert_padding.pad_input,
            flash_attn.layers.rotary.apply_rotary_emb,
        ):
            assert ours.__module__.startswith("compiled_attn."), ours
    """)
