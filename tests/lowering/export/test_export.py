"""`torch.export`, and packages made by AOTInductor."""

import copy
import threading
from pathlib import Path

import pytest
import torch
from torch._inductor.package import load_package
from torch.utils._pytree import tree_leaves

import compiled_attn
from compiled_attn.kernels.reference import whole
from compiled_attn.lowering.export.exported import in_plain_ops, lower
from compiled_attn.lowering.fuse import why_no_gain
from compiled_attn.lowering.hook import is_our_op
from tests.lowering.graphs import Fused
from tests.support import ROOT, assert_as_accurate, eager_attention, run_python, widened

STORED = ROOT / "tests" / "stored"
OPTIONS = {"softcap": 20.0, "window_left": 30, "align": "bottom_right"}


class Model(torch.nn.Module):
    """An explicit call with most options, and attention that is written out."""

    def __init__(self, attend=compiled_attn.flash_with_lse):
        super().__init__()
        self.attend = attend
        self.slopes, self.sinks = (torch.nn.Parameter(torch.linspace(*ends, 4)) for ends in ((0, 0.2), (-1, 1)))

    def forward(self, x, keep):
        q, k, v = x.permute(2, 0, 3, 1, 4)
        keep, i = keep[:, None, None], torch.arange(x.shape[1], device=x.device)
        heads = {"alibi_slopes": self.slopes, "sinks": self.sinks}
        out, lse = self.attend(q[:, :, 1:], k[:, :2], v[:, :2], keep, is_causal=True, **heads, **OPTIONS)
        written_out = (q @ k.mT / 8).masked_fill((i > i[:, None]) | ~keep, float("-inf")).softmax(-1) @ v
        return out.transpose(1, 2).flatten(2), lse, written_out


def example(batch, length, device="cpu", dtype=torch.float32):
    x = torch.arange(batch * length * 3 * 4 * 64).square().remainder(1009).sin().view(batch, length, 3, 4, 64)
    keep = torch.arange(length) < length - torch.arange(batch)[:, None] * (length // (2 * batch))
    return x.to(device, dtype), keep.to(device)


def dynamic_sizes():
    return {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", min=3, max=8192)}


def export(device="cpu", dtype=torch.float32):
    sizes = dynamic_sizes()
    return torch.export.export(Model().to(device, dtype), example(2, 40, device, dtype), dynamic_shapes=(sizes, sizes))


@torch.no_grad()
def assert_right(results, args):
    oracle = Model(eager_attention).to(args[0])
    eager, exact = oracle(*args), copy.deepcopy(oracle).double()(*map(widened, args))
    assert_as_accurate(*(dict(enumerate(each)) for each in (results, eager, exact)), args[0].dtype)


def our_ops(program):
    return {node.target._opname for node in program.graph.nodes if is_our_op(node)}


def run_elsewhere(folder, loading, inputs):
    """In another process, where `loading` must define `model`. Gives each call's results, and its inputs afterwards."""
    torch.save(inputs, folder / "inputs")
    running = f"torch.save([(model(*args), args) for args in torch.load('{folder}/inputs')], '{folder}/outputs')"
    run_python("-c", f"import sys, torch\n{loading}\n{running}")
    return torch.load(folder / "outputs")


def test_a_saved_program_runs_in_another_process(tmp_path):
    torch.export.save(export(), tmp_path / "model.pt2")
    loading = f"import compiled_attn\nmodel = torch.export.load('{tmp_path}/model.pt2').module()"
    inputs = [example(3, 77), example(1, 18)]
    for (results, _), args in zip(run_elsewhere(tmp_path, loading, inputs), inputs, strict=True):
        assert_right(results, args)


@pytest.mark.parametrize(
    ("name", "ops"),
    [("flash", {"flash_with_lse"}), *((name, {"attention_forward", "tile_map"}) for name in ("core", "fused"))],
)
def test_programs_stored_in_format_1(name, ops):
    """These files must never be made anew: they stand for what users have saved."""
    program = torch.export.load(STORED / f"v1_{name}.pt2")
    assert our_ops(program) == ops
    for each in (program, lower(program, why_no_gain, lambda *_: NotImplemented)):
        assert_right(each.module()(*example(3, 50)), example(3, 50))


def test_a_program_of_a_later_format_is_refused():
    program = torch.export.load(STORED / "v1_core.pt2")
    for node in filter(is_our_op, program.graph.nodes):
        node.args = (*node.args[:-1], node.args[-1].replace("v1", "v2", 1))
    with pytest.raises(ValueError, match="variant has format v2, and this compiled_attn reads v1; upgrade it"):
        program.module()(*example(2, 40))


def test_lowering_fuses_a_copy():
    program = export()
    before = str(program)
    fused = lower(program, why_no_gain, lambda *_: NotImplemented)
    assert [node.target for node in fused.graph.nodes].count(torch.ops.compiled_attn.attention_forward.default) == 2
    assert_right(fused.module()(*example(3, 77)), example(3, 77))
    assert str(program) == before
    plain = lower(fused, why_no_gain, whole.forward)
    assert not our_ops(plain)
    assert_right(plain.module()(*example(3, 77)), example(3, 77))


class UnderAutocast(torch.nn.Module):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return compiled_attn.flash(x, x, x)


def test_decomposing_keeps_autocast():
    x = torch.randn(1, 2, 8, 16)
    program, expected = torch.export.export(UnderAutocast(), (x,)), UnderAutocast()(x)
    assert expected.dtype == torch.bfloat16
    for each in (program.run_decompositions(), lower(program, why_no_gain, in_plain_ops)):
        torch.testing.assert_close(each.module()(x), expected)


class Literals(torch.nn.Module):
    def forward(self, x, keep):
        q, k, v = x.permute(2, 0, 3, 1, 4)
        i = torch.arange(x.shape[1], device=x.device)
        mask = torch.where(
            keep[:, None, None] & (i <= i[:, None]), torch.tensor(0.0, device=x.device), torch.tensor(-1e9).to(x)
        )
        return (q @ k.mT / 8 + mask).softmax(-1) @ v


def test_literal_tensors_are_read_as_numbers():
    fused = lower(torch.export.export(Literals(), example(2, 40)), why_no_gain, lambda *_: NotImplemented)
    (call,) = fused.graph.find_nodes(op="call_function", target=torch.ops.compiled_attn.attention_forward.default)
    assert "constant:float:-1000000000.0" in call.args[-1]
    torch.testing.assert_close(fused.module()(*example(2, 40)), Literals()(*example(2, 40)))


def test_torchs_own_entry_point_says_what_to_call():
    with pytest.raises(Exception, match=r"call compiled_attn\.aoti_compile_and_package instead"):
        torch._inductor.aoti_compile_and_package(export())


def test_a_module_is_no_program():
    with pytest.raises(TypeError, match=r"expected the result of torch\.export\.export, got Model"):
        compiled_attn.aoti_compile_and_package(Model())


class Named(torch.nn.Module):
    def __init__(self, buffer="bias", module="layer"):
        super().__init__()
        self.add_module(module, torch.nn.Module())
        getattr(self, module).register_buffer(buffer, torch.randn(8, 8))

    def forward(self, x, **biases):
        return (x @ x.mT + sum(tree_leaves((list(self.buffers()), biases)))).softmax(-1) @ x


@pytest.mark.parametrize("name", ['a"b', "a'b", "a\\b", "a\nb"])
def test_names_that_torch_would_paste_into_source_are_refused(name):
    x = torch.ones(8, 8)
    for model, biases in ((Named(buffer=name), {}), (Named(module=name), {}), (Named(), {"nested": {name: x + 1}})):
        with pytest.raises(ValueError, match="must be printable, with no quote or backslash"):
            compiled_attn.aoti_compile_and_package(torch.export.export(model, (x,), biases))


def test_a_keyword_must_be_an_identifier():
    program = torch.export.export(Named(), (torch.ones(8, 8),), {"a*/b": torch.ones(8, 8)})
    with pytest.raises(ValueError, match=r"must be an identifier, got 'a\*/b'"):
        compiled_attn.aoti_compile_and_package(program)


def test_a_variant_with_a_line_break_is_refused():
    program = torch.export.load(STORED / "v1_core.pt2")
    for node in filter(is_our_op, program.graph.nodes):
        node.args = (*node.args[:-1], node.args[-1].replace("-inf", "-inf\n"))
    with pytest.raises(ValueError, match="a string passed to compiled_attn must be printable"):
        compiled_attn.aoti_compile_and_package(program)


def test_compiling_takes_any_name():
    name, x = "größe\"'\\\n*/", torch.randn(8, 8)
    model = Named(name, name)
    fused = Fused(model, backend="eager")
    torch.testing.assert_close(fused(x, **{name: x + 1}), model(x, **{name: x + 1}))
    assert fused.is_fused


class Server(torch.nn.Module):
    """A step on a paged cache, merged with attention over the step's own tokens, as packed sequences."""

    def forward(self, x, caches, lengths, table, angles):
        q, k, v = x.permute(2, 0, 3, 1, 4)
        new = {"key": k[:, :2], "value": v[:, :2], "rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        cached = compiled_attn.flash_kvcache(
            q, *caches, lengths, page_table=table, **new, is_causal=True, return_lse=True
        )
        starts = torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]
        out, lse = compiled_attn.flash_varlen(
            *x.flatten(0, 1).unbind(1), starts, starts, window_left=9, return_lse=True
        )
        own = out.unflatten(0, x.shape[:2]).transpose(1, 2), lse.unflatten(1, x.shape[:2]).transpose(0, 1)
        return compiled_attn.merge(*map(torch.stack, zip(cached, own, strict=True)))


def serving_example(batch, length, device="cpu", dtype=torch.float32):
    caches = torch.randn(2, 400, 2, 16, 64).to(device, dtype)
    tables = torch.randint(1, 500, (batch,)), torch.randperm(400)[: batch * 50].view(batch, 50)
    return (
        example(batch, length, device, dtype)[0],
        caches,
        *(x.int().to(device) for x in tables),
        torch.randn(800, 16).to(device),
    )


def export_server(device="cpu", dtype=torch.float32):
    batch, length = torch.export.Dim("batch", max=8), torch.export.Dim("length", max=300)
    sizes = {0: batch, 1: length}, None, {0: batch}, {0: batch}, None
    return torch.export.export(Server(), serving_example(2, 5, device, dtype), dynamic_shapes=sizes)


def assert_serves(model, device="cpu", dtype=torch.float32):
    for sizes in ((3, 1), (2, 7), (5, 200)):
        args = serving_example(*sizes, device, dtype)
        copies = [x.clone() for x in args]
        loose = {"atol": 0.02, "rtol": 0.02} if dtype.itemsize == 2 else {"atol": 1e-4, "rtol": 1e-4}
        torch.testing.assert_close((*model(*args), args[1]), (*Server()(*copies), copies[1]), **loose)


def serve_both_ways(x, caches, other_caches, lengths, table, angles, decomposed=None):
    """What v1_serving.pt2 was exported from, with a `Server` after `run_decompositions` as `decomposed`."""
    starts = torch.arange(x.shape[0] + 1) * x.shape[1]
    return (
        Server()(x, caches, lengths, table, angles),
        (decomposed or Server())(x, other_caches, lengths, table, angles),
        compiled_attn.flash_kvcache(x[:, :, 0].transpose(1, 2), *caches, lengths, page_table=table),
        compiled_attn.flash_varlen(*x.flatten(0, 1).unbind(1), starts, starts, is_causal=True),
    )


def test_serving_stored_in_format_1():
    """This file must never be made anew either."""
    program = torch.export.load(STORED / "v1_serving.pt2")
    public = {"flash_varlen", "flash_varlen_with_lse", "flash_kvcache_with_lse", "merge"}
    assert our_ops(program) == public | {"ragged_forward"}
    assert any(torch.ops.compiled_attn.cache_append.default in node.args for node in program.graph.nodes)
    x, caches, *rest = serving_example(3, 7)
    got, want = ([x, caches.clone(), -caches, *rest] for _ in range(2))
    torch.testing.assert_close((program.module()(*got), got), (serve_both_ways(*want), want))


def test_a_decomposed_server_stored_in_format_1():
    assert_serves(torch.export.load(STORED / "v1_decomposed_server.pt2").module())


class Deployed(torch.nn.Module):
    """Every op in one model, since each package takes long to build."""

    def __init__(self):
        super().__init__()
        self.add_module("größe*/", Model())  # the names of its parameters reach the C++

    def forward(self, x, keep, *step):
        return getattr(self, "größe*/")(x, keep), small_step(*step)


def small_step(x, caches, lengths, table, starts):
    """`Server` would take three times as long to package."""
    q, k, v = x
    out, lse = compiled_attn.flash_kvcache(q, *caches, lengths, page_table=table, key=k, value=v, return_lse=True)
    own, own_lse = compiled_attn.flash_varlen(*x[..., 0, :], starts, starts, return_lse=True)
    return compiled_attn.merge(torch.stack([out[:, :, 0], own]), torch.stack([lse[..., 0], own_lse.T]))


def small_step_example():
    tables = torch.randint(8, (3,)), torch.randperm(6).view(3, 2), torch.tensor([0, 1, 3])
    return torch.randn(3, 3, 2, 1, 8), torch.randn(2, 6, 2, 4, 8), *(x.int() for x in tables)


def assert_refuses_wrong_tables(package, args, capture):
    *dense, x, caches, lengths, table, starts = args
    freed = table.index_fill(1, torch.tensor(0), -1)
    wrong = (lengths + 8, table, starts), (torch.full_like(lengths, 5), freed, starts), (lengths, table, starts * 2)
    for tables in wrong:
        with pytest.raises(RuntimeError) as raised:
            package(*dense, x, caches.clone(), *tables)
        assert "Expected" in f"{raised.value} {capture.readouterr().err}"  # some versions of torch only print it


def test_a_cpu_package_needs_nothing_of_ours(tmp_path, capfd):
    inputs, sizes = [(*example(*each), *small_step_example()) for each in ((2, 40), (1, 133))], dynamic_sizes()
    program = torch.export.export(Deployed(), inputs[0], dynamic_shapes=(sizes, sizes, (None,) * 5))
    configs = {"aot_inductor.precompile_headers": False}  # which pay only from the second package on
    path = compiled_attn.aoti_compile_and_package(program, package_path=f"{tmp_path}/m.pt2", inductor_configs=configs)
    assert_refuses_wrong_tables(load_package(path), inputs[0], capfd)
    loading = f"sys.modules['compiled_attn'] = None\nmodel = torch._inductor.aoti_load_package('{path}')"
    runs = run_elsewhere(tmp_path, f"import torch._inductor.codecache\n{loading}", inputs)
    for ((dense, served), afterwards), args in zip(runs, inputs, strict=True):
        assert_right(dense, args[:2])
        torch.testing.assert_close((served, afterwards), (small_step(*args[2:]), args))  # both have appended by now


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_serving_lowers_to_ordinary_ops(is_decomposed):
    program = export_server()
    plain = lower(program.run_decompositions({}) if is_decomposed else program, why_no_gain, in_plain_ops)
    assert "compiled_attn" not in str([(node.target, node.args[:1]) for node in plain.graph.nodes])
    assert_serves(plain.module())


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_a_runtime_gets_tables_of_32_bits_that_did_not_wrap(is_decomposed):
    x, caches, lengths, *rest = serving_example(2, 5)
    program = torch.export.export(Server(), (x, caches, lengths.long(), *rest))
    program = program.run_decompositions({}) if is_decomposed else program
    kept = lower(program, why_no_gain, lambda *_: NotImplemented, lambda *_: True)
    with pytest.raises(ValueError, match=f"cache_seqlens must be .* got {2**31 - 1}"):
        kept.module()(x, caches, lengths.long() + 2**32, *rest)
    calls = [node for node in kept.graph.nodes if "compiled_attn" in str((node.target, node.args[:1]))]
    assert torch.int64 not in {x.meta["val"].dtype for node in calls for x in node.all_input_nodes}


@pytest.mark.gpu
def test_a_gpu_package_serves(tmp_path):
    path = compiled_attn.aoti_compile_and_package(
        export_server("cuda", torch.bfloat16), package_path=f"{tmp_path}/m.pt2"
    )
    package, args = load_package(path), serving_example(3, 1, "cuda", torch.bfloat16)
    assert_serves(package, "cuda", torch.bfloat16)

    args[3][1] = -1
    torch.cuda._sleep(10**9)  # or a later op of this very run might find the fault
    assert package(*args)[0].isnan().flatten(1).all(1).tolist() == [False, True, False]
    with pytest.raises(RuntimeError):
        package(*args)
    assert_serves(package, "cuda", torch.bfloat16)


def test_the_shim_launches_what_python_would(tmp_path):
    launched = run_python(Path(__file__).with_name("package_for_mock_gpu.py"), tmp_path)
    assert launched.count("hopper_attention_forward") == 8


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_gpu_package_on_several_threads_and_streams(tmp_path, dtype):
    path = compiled_attn.aoti_compile_and_package(export("cuda", dtype), package_path=f"{tmp_path}/model.pt2")
    package, results = load_package(path, num_runners=4), {}
    runs = {sizes: example(*sizes, "cuda", dtype) for sizes in ((1, 3), (3, 333), (16, 1024), (2, 2049))}
    torch.cuda.synchronize()

    def run(sizes):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[sizes] = [package(*runs[sizes]) for _ in range(5)][-1]

    threads = [threading.Thread(target=run, args=[sizes]) for sizes in runs]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    torch.cuda.synchronize()
    for sizes, args in runs.items():
        assert_right(results[sizes], args)
    with pytest.raises(RuntimeError):
        package(*example(1, 8193, "cuda", dtype))
