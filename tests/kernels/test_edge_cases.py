"""Inputs of the kinds that have broken attention kernels, each with its right answer."""

import threading

import pytest
import torch

import compiled_attn
from compiled_attn import flash
from tests.support import Backend, assert_flash_matches, assert_matches, eager_attention, outputs_and_gradients

GPU_BACKENDS = ["triton-cuda-bfloat16", "hopper-cuda-bfloat16", "ampere-cuda-bfloat16"]


def blank(backend, queries, values):
    """q = k = 0, so that every visible key weighs the same; each value row holds one number."""
    value = torch.tensor(values, dtype=torch.float32)[:, None].expand(-1, 64)
    return [backend.put(x, True) for x in (torch.zeros(queries, 64), torch.zeros(len(values), 64), value.contiguous())]


def assert_equals(got, want):
    torch.testing.assert_close(got, torch.tensor(want).to(got).expand_as(got))


def test_a_row_of_finite_fills_averages_the_values(backend):
    query, key, value = blank(backend, 1, [1, 2, 3])
    out = flash(query, key, value, backend.put(torch.full((1, 3), torch.finfo(backend.dtype).min)))
    out.backward(torch.ones_like(out))
    assert_equals(out, 2)
    assert_equals(value.grad, 1 / 3)


@pytest.mark.parametrize("fill", [-1e9, "min"])
def test_left_padding_matches_eager(backend, fill):
    """Its first rows are all fill and see every key, so no tile of theirs may be skipped."""
    lowest = torch.finfo(backend.dtype).min
    keep = torch.ones(300, 300, dtype=torch.bool).tril() & (torch.arange(300) >= 140)
    mask = backend.put(torch.zeros(300, 300).masked_fill(~keep, lowest if fill == "min" else max(fill, lowest)))
    inputs = backend.qkv(300, lead=(1, 1))
    got = outputs_and_gradients(flash, inputs, {"attn_mask": mask})
    want = outputs_and_gradients(lambda *args: eager_attention(*args, mask)[0], inputs, {})
    tolerance = 1e-4 if backend.dtype == torch.float32 else 8 * torch.finfo(backend.dtype).eps
    torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)


def test_a_large_score_beats_a_mild_fill(backend):
    query, key, value = blank(backend, 1, [0] * 199 + [1])
    with torch.no_grad():
        query[0, 0], key[-1, 0] = 128, 128
    mask = backend.put(torch.zeros(200).index_fill(0, torch.arange(100, 200), -1e4))
    assert_equals(flash(query, key, value, mask, scale=1.0), 1)


def test_hidden_keys_may_hold_nan(backend):
    query, key, value = blank(backend, 2, [1, 3, 100])
    key.detach()[-1] = torch.nan
    assert_equals(flash(query, key, value, backend.put(torch.tensor([True, True, False]))), 2)


@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_logits(backend, sign):
    ones = backend.put(torch.ones(2, 200, 64))
    assert_equals(flash(64 * ones, sign * 64 * ones, ones), 1)


def test_a_window_includes_both_ends(backend):
    assert_equals(flash(*blank(backend, 12, range(12)), is_causal=True, window_left=3)[9], 7.5)


@pytest.mark.parametrize(("align", "rows"), [("top_left", [[0], [0.5]]), ("bottom_right", [[1.5], [2]])])
def test_alignment(backend, align, rows):
    assert_equals(flash(*blank(backend, 2, range(5)), is_causal=True, align=align), rows)


def test_a_steep_bias_one_past_a_tile(backend):
    length = 257 if backend[:2] == ("triton", "cpu") else 1025
    bias = backend.put((torch.arange(length)[:, None] - torch.arange(length)).float())
    assert_flash_matches(*backend.qkv(length, lead=(1, 1)), is_causal=True, bias=bias)


def test_a_bias_with_odd_strides(backend):
    assert_flash_matches(*backend.qkv(61), bias=backend.randn(61, 61, 2).permute(2, 1, 0))


def test_one_dynamic_graph_serves_aligned_and_odd_lengths(backend):
    def attend(query, key, value, bias):
        return flash(query, key, value, bias=bias)

    torch.compiler.reset()
    compiled = torch.compile(
        attend, dynamic=True, fullgraph=True, backend="inductor" if backend.device == "cuda" else "aot_eager"
    )
    for length, stance in ((128, "default"), (61, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            inputs = *backend.qkv(length), backend.randn(length, length)
            assert_matches(compiled, lambda q, k, v, bias: eager_attention(q, k, v, bias=bias)[0], *inputs)


@pytest.mark.parametrize(
    "make",
    [
        lambda b: b.randn(2, 2, 64, 70).mT,
        lambda b: b.randn(2, 70, 2, 64).transpose(1, 2),
        lambda b: b.randn(2, 2, 140, 67)[:, :, ::2, 1:65],
        lambda b: b.randn(64).expand(2, 2, 70, 64),
        lambda b: b.randn().expand(2, 2, 70, 64),
    ],
)
def test_strides_of_the_incoming_gradient(backend, make):
    inputs, grad = backend.qkv(70), make(backend).detach()
    out = flash(*inputs)
    got, want = (torch.autograd.grad(out, inputs, x, retain_graph=True) for x in (grad, grad.contiguous()))
    torch.testing.assert_close(got, want)


def test_keys_that_are_expanded(backend):
    def attend(function):
        return lambda query, key, value: function(query, key.expand(2, 2, -1, -1), value.expand(2, 2, -1, -1))

    assert_matches(attend(compiled_attn.flash_with_lse), attend(eager_attention), *backend.qkv(33, key_lead=(1, 1)))


def test_the_first_backward_equals_the_second(backend):
    inputs = backend.qkv(47, 53)
    first, second = (outputs_and_gradients(flash, inputs, {"window_right": 5}) for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.fixture(params=GPU_BACKENDS)
def gpu(request):
    with Backend.named(request.param).forced() as chosen:
        yield chosen


@pytest.mark.gpu
@pytest.mark.parametrize("lead", [(65536, 1), (1, 65536)])
def test_more_heads_than_a_grid_axis_holds(gpu, lead):
    query, key, _ = gpu.qkv(2, lead=lead)
    value = torch.ones_like(key, requires_grad=True)
    out = flash(query, key * 0, value)
    out.sum().backward()
    assert_equals(out, 1)
    assert_equals(value.grad, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("which", ["query", "key", "bias", "grad"])
def test_offsets_beyond_32_bits(gpu, which):
    near = dict(zip(("query", "key", "value"), gpu.qkv(3, lead=(1,)), strict=True))
    near |= {"bias": gpu.randn(1, 3, 3), "grad": gpu.randn(1, 3, 64)}
    far = torch.empty_strided(near[which].shape, (0, 2**30, 1), dtype=gpu.dtype, device="cuda")
    far = near | {which: far.copy_(near[which].detach()).requires_grad_()}

    def run(grad, **inputs):
        out = flash(**inputs)
        return out, *torch.autograd.grad(out, list(inputs.values()), grad.detach())

    torch.testing.assert_close(run(**far), run(**near))


@pytest.mark.gpu
def test_gradients_are_bit_equal_from_run_to_run(gpu):
    inputs, bias = gpu.qkv(2048, lead=(2, 8)), gpu.randn(2048)

    def gradients():
        out = flash(*inputs, is_causal=True, bias=bias)
        return torch.autograd.grad(out, [*inputs, bias], out.detach())

    torch.use_deterministic_algorithms(True)
    try:
        first = gradients()
        assert all(all(map(torch.equal, first, gradients())) for _ in range(30))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
def test_kernels_run_on_the_current_stream(gpu):
    inputs = gpu.qkv(256)
    want = outputs_and_gradients(flash, inputs, {"is_causal": True})
    late = [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on another stream would start before its inputs are written
        for target, source in zip(late, inputs, strict=True):
            target.copy_(source.detach()).requires_grad_()
        got = outputs_and_gradients(flash, late, {"is_causal": True})
    torch.cuda.synchronize()
    torch.testing.assert_close(got, want, atol=0, rtol=0)


@pytest.mark.gpu
def test_a_thread_with_no_cuda_context(gpu):
    inputs, results = gpu.qkv(100), []
    flash(*inputs)  # leaves its buffers in the allocator, so that the thread makes no CUDA call before ours

    def attend():
        with compiled_attn.use_kernel(gpu.kernel):
            results.append(flash(*inputs))

    thread = threading.Thread(target=attend)
    thread.start()
    thread.join()
    assert torch.equal(results[0], flash(*inputs))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_than_the_current(gpu):
    assert_flash_matches(*gpu._replace(device="cuda:1").qkv(200), is_causal=True)
