"""The pass inside Inductor: switching it, the compile caches, other passes and other threads."""

import pytest
import torch
from torch._inductor import config

import compiled_attn
from compiled_attn.lowering import hook
from tests.support import ROOT, count_fused, run_python


def attention(x):
    return (x @ x.mT).tanh().softmax(-1) @ x


def is_fused(**options):
    torch.compiler.reset()
    compiled, x = torch.compile(attention, options=options), torch.randn(2, 32, 8)
    torch.testing.assert_close(compiled(x), attention(x))
    return count_fused(lambda: compiled(x)) == 1


def test_switching_is_never_served_from_a_cache(monkeypatch):
    assert is_fused()
    with compiled_attn.disable():
        assert not is_fused()
        with compiled_attn.enable():
            assert is_fused()
        assert not is_fused()
    monkeypatch.setenv("COMPILED_ATTN_FUSE", "0")
    assert not is_fused()
    monkeypatch.setenv("COMPILED_ATTN_FUSE", "always")
    assert is_fused()


def test_a_plain_call_lasts(monkeypatch):
    monkeypatch.setattr(hook, "_switch", None)
    compiled_attn.disable()
    assert not is_fused()


def test_caches_hit_until_the_package_changes(monkeypatch, tmp_path):
    def hits():
        torch._dynamo.utils.counters.clear()
        assert is_fused()
        return torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]

    hits()
    assert hits() == 1
    monkeypatch.setattr(hook, "_source_hash", lambda: f"edited {tmp_path} {id(tmp_path)}")
    assert hits() == 0


@pytest.mark.usefixtures("default_settings")
@pytest.mark.parametrize("how", ["assigned", "patched", "as an option", "calling the earlier one"])
def test_a_pass_of_the_users_runs_too(how):
    seen, earlier, options = [], config.pre_grad_custom_pass, {}

    def theirs(graph):
        seen.append(str(graph))
        if how == "calling the earlier one":
            earlier(graph)

    with config.patch(pre_grad_custom_pass=theirs if how == "patched" else None):
        if how == "as an option":
            options = {"pre_grad_custom_pass": theirs}
        elif how != "patched":
            config.pre_grad_custom_pass = theirs
        assert is_fused(**options)
    assert is_fused()
    assert len(seen) == 1 and "softmax" in seen[0]


def test_an_unknown_mode_is_an_error(monkeypatch):
    monkeypatch.setenv("COMPILED_ATTN_FUSE", "yes")
    with pytest.raises(Exception, match="COMPILED_ATTN_FUSE must be 0, 1 or always, got 'yes'"):
        is_fused()


def test_aot_inductor_gets_no_python_op():
    graph = torch.export.export(
        type("Model", (torch.nn.Module,), {"forward": lambda _, x: attention(x)})(), (torch.ones(2, 32, 8),)
    ).graph
    with torch._inductor.virtualized.V.set_aot_compilation(True):
        config.pre_grad_custom_pass(graph)
    assert "compiled_attn" not in str(graph)
    config.pre_grad_custom_pass(graph)
    assert "compiled_attn" in str(graph)


def test_the_backend_fuses_even_when_the_pass_is_off():
    entry = 'compiled_attn = "compiled_attn.lowering.hook:backend"'
    assert entry in (ROOT / "pyproject.toml").read_text()
    torch.compiler.reset()
    compiled, x = torch.compile(attention, backend=hook.backend, options={"size_asserts": False}), torch.randn(2, 32, 8)
    with compiled_attn.disable():
        torch.testing.assert_close(compiled(x), attention(x))
    assert count_fused(lambda: compiled(x)) == 1


def test_other_threads_fuse_too():
    script = """
import threading
from tests.lowering import test_hook
thread = threading.Thread(target=lambda: print(test_hook.is_fused()))
thread.start()
thread.join()
"""
    assert run_python("-c", script, COMPILED_ATTN_FUSE="always") == "True\n"
