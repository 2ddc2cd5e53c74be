"""`flash_kvcache`: writing to a cache, and doing so under torch.compile and in CUDA graphs."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from compiled_attn import flash_kvcache, use_kernel
from tests.ops.ragged import FP8, ints, paged, rotated, starts
from tests.support import Backend, assert_as_accurate, eager_attention, widened

pytestmark = pytest.mark.interpreted_once


def draw(backend, *shape):
    return backend.randn(*shape, grad=False)


def angles(backend, positions, pairs):
    turns = torch.rand(positions, pairs) * 6.28
    return {"rotary_cos": backend.put(turns.cos()), "rotary_sin": backend.put(turns.sin())}


def test_decoding_token_by_token_equals_one_causal_call(backend):
    (q, k, v), prompt = (draw(backend, 2, heads, 24, 64) for heads in (4, 2, 2)), 19
    *caches, table = paged([torch.full_like(k, torch.nan)] * 2, 4)
    rotary, outs = angles(backend, 24, 16), []
    for rows in (slice(0, prompt), *(slice(i, i + 1) for i in range(prompt, 24))):
        new = {"key": k[:, :, rows], "value": v[:, :, rows], "page_table": table, "is_causal": True}
        outs.append(flash_kvcache(q[:, :, rows], *caches, rows.start, **new, **rotary))
    q, k = (rotated(x, *rotary.values(), torch.arange(24)[None], True).to(x.dtype) for x in (q, k))
    eager, exact = (eager_attention(*x, is_causal=True)[0] for x in ((q, k, v), map(widened, (q, k, v))))
    assert_as_accurate({"out": torch.cat(outs, 2)}, {"out": eager}, {"out": exact}, backend.dtype)


@pytest.mark.parametrize(
    ("interleaved", "pairs", "per_query"), [(True, 20, True), (False, 12, False), (False, 20, True)]
)
def test_rotary(backend, interleaved, pairs, per_query):
    q, k, v = draw(backend, 2, 10, 3, 40), draw(backend, 2, 10, 2, 40), draw(backend, 2, 10, 2, 24)
    caches = draw(backend, 3, 10, 16, 40), draw(backend, 3, 10, 16, 24)
    rotary, offsets = angles(backend, 30, pairs), ints(backend, [27, 0])
    expected, places = [x.clone() for x in caches], offsets[:, None] + torch.arange(3, device=q.device)
    for cache, new in zip(expected, (rotated(k, *rotary.values(), places[:, :2], interleaved), v), strict=True):
        cache[2, :, 14:], cache[0, :, 5:7] = new
    turned = rotated(q, *rotary.values(), places if per_query else places[:, :1], interleaved).to(q.dtype)
    rows, lengths = {"cache_batch_idx": ints(backend, [2, 0])}, ints(backend, [14, 5])
    rotary |= {"rotary_seqlens": offsets, "rotary_interleaved": interleaved, "rotary_per_query": per_query}
    out = flash_kvcache(q, *caches, lengths, key=k, value=v, **rows, **rotary)
    torch.testing.assert_close(list(caches), expected)
    torch.testing.assert_close(out, flash_kvcache(turned, *expected, lengths + 2, **rows))
    assert lengths.tolist() == [14, 5]


def test_packed_keys_into_a_cache_of_any_strides(backend):
    if backend.is_cuda_kernel:
        pytest.skip("leaves these strides to Triton")
    q, k, v = (draw(backend, 7, 2, 16) for _ in range(3))
    caches = [draw(backend, 3, 2, 16, 8).mT for _ in range(2)]
    expected = [x.clone() for x in caches]
    for cache, new in zip(expected, (k, v), strict=True):
        cache[0, :, 4:8], cache[2, :, 1:3] = new[:4].transpose(0, 1), new[4:6].transpose(0, 1)
    packing, lengths = {"cu_seqlens_q": starts([4, 0, 2], backend.device)}, ints(backend, [4, 8, 1])
    out = flash_kvcache(q, *caches, lengths, key=k, value=v, **packing)
    assert all(map(torch.equal, caches, expected))
    assert torch.equal(out, flash_kvcache(q, *expected, ints(backend, [8, 8, 3]), **packing))


@pytest.mark.parametrize("dtype", [FP8, torch.int8], ids=str)
def test_wide_keys_are_rounded_into_eight_bits(backend, dtype):
    if dtype == FP8 and backend.device == "cpu" and backend.kernel != "reference":
        pytest.skip("the interpreter rounds FP8 wrongly")
    q, k, v = (draw(backend, 2, 2, 3, 32) for _ in range(3))
    caches = [torch.zeros(2, 2, 8, 32, device=backend.device).to(dtype) for _ in range(2)]
    descales = [backend.put(torch.rand(2, 2) / 100 + 0.003, dtype=torch.float32) for _ in range(2)]
    flash_kvcache(q, *caches, 5, key=k, value=v, k_descale=descales[0], v_descale=descales[1])
    for cache, new, descale in zip(caches, (k, v), descales, strict=True):
        scaled = new.float() / descale[..., None, None]
        expected = scaled.clamp(-448, 448) if dtype == FP8 else scaled.round().clamp(-128, 127)
        assert torch.equal(cache[:, :, 5:].float(), expected.to(dtype).float())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cache_seqlens": 15}, ValueError, "cache_seqlens must be between 0 and 14, which leaves room"),
        ({"cache_seqlens": torch.tensor([3, 15])}, ValueError, r"cache_seqlens must be between 0 and 14 .* at \[1\]"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens must say where"),
        ({"page_table": torch.tensor([[0, 1]])}, ValueError, r"page_table must have shape \(2, any\), got \(1, 2\)"),
        ({"page_table": torch.tensor([[0, 1], [4, 3]])}, ValueError, "page_table must be between 0 and 3"),
        ({"page_table": torch.zeros(2, 2)}, TypeError, "page_table must be torch.int32"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, ValueError, "cache_batch_idx must be between 0 and 1"),
        ({"cache_leftpad": torch.tensor([0, 4])}, ValueError, "cache_leftpad must be between 0 and 3"),
        ({"value": None}, ValueError, "got no value"),
        ({"value": torch.ones(2, 1, 2, 16).half()}, TypeError, "value must be torch.float32, got torch.float16"),
        ({"key": torch.ones(2, 2, 2, 16)}, ValueError, r"key must have shape \(2, 1, 2, 16\)"),
        ({"rotary_cos": torch.ones(9, 4)}, ValueError, "needs both"),
        ({"rotary_cos": torch.ones(4, 4), "rotary_sin": torch.ones(4, 4)}, ValueError, "the rows of rotary_cos"),
        ({"sinks": torch.ones(3)}, ValueError, "sinks must have shape"),
        ({"bias": torch.ones(4)}, ValueError, "the keys' lengths must be between 0 and 4"),
        ({"scheduler_metadata": torch.tensor([2, 1, 0])}, ValueError, "must come from get_scheduler_metadata"),
        ({"out": torch.ones(2, 2, 1, 8)}, ValueError, "out must have the shape"),
        ({"out": torch.ones(16).expand(2, 2, 1, 16)}, ValueError, "out must not be expanded"),
        ({"out": torch.ones(2, 2, 1, 16, requires_grad=True)}, ValueError, "out must not be a leaf that needs"),
        ({"out": torch.inference_mode()(torch.ones)(2, 2, 1, 16)}, ValueError, "out was made in inference mode"),
        ({"cache_seqlens": [3, 4]}, TypeError, "cache_seqlens must be a tensor, an integer or None, got a list"),
        ({"page_table": torch.tensor(0)}, ValueError, r"page_table must be a tensor of rank 2, got shape \(\)"),
        ({"cu_seqlens_q": [0, 1, 2]}, ValueError, "cu_seqlens_q must be a tensor of rank 1, got a list"),
        ({"cache_seqlens": 2.5}, TypeError, "cache_seqlens must be a tensor, an integer or None, got a float"),
    ],
    ids=lambda x: next(iter(x)) if isinstance(x, dict) else "",
)
def test_bad_input_writes_nothing(change, error, message):
    cache, new = torch.zeros(4, 1, 8, 16), torch.ones(2, 1, 2, 16)
    good = {"cache_seqlens": 3, "key": new, "value": new, "page_table": torch.tensor([[0, 1], [2, 3]])}
    with pytest.raises(error, match=message):
        flash_kvcache(torch.ones(2, 2, 1, 16), cache, cache, **good | change)
    assert not cache.any()


def test_a_cache_from_inference_mode_is_written_outside_it():
    caches, new = torch.inference_mode()(torch.zeros)(2, 1, 1, 2, 16), torch.ones(1, 1, 2, 16)
    assert torch.equal(flash_kvcache(new, *caches, 0, key=new, value=new), new)
    assert caches.all()


def test_a_call_without_queries_still_appends(backend):
    new = draw(backend, 1, 1, 2, 64)
    caches = [torch.zeros_like(new) for _ in range(2)]
    flash_kvcache(new[:, :, :0], *caches, 0, key=new, value=-new)
    assert torch.equal(caches[0], new) and torch.equal(caches[1], -new)


def test_a_kernels_refusal_writes_nothing():
    cache, new = torch.zeros(2, 1, 8, 16), torch.ones(2, 1, 2, 16)
    with use_kernel("hopper"), pytest.raises(RuntimeError, match="needs a Hopper GPU"):
        flash_kvcache(new, cache, cache, 3, key=new, value=new)
    assert not cache.any()


def two_layers(q, caches, lengths, table, rotary):
    for layer in range(2):
        new = {"key": q[:, :2], "value": q[:, 2:], "page_table": table}
        q = flash_kvcache(q, caches[layer, 0], caches[layer, 1], lengths, **new, **rotary, is_causal=True)
    return q


def step_inputs(backend):
    table = ints(backend, [range(first, 222, 3) for first in range(3)])
    q, caches = draw(backend, 3, 4, 1, 64), draw(backend, 2, 2, 222, 2, 8, 64)
    return q, caches, ints(backend, [500, 0, 77]), table, angles(backend, 592, 32)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_compiled_step_appends_to_views_without_copying_the_cache(device):
    q, caches, *rest = step_inputs(Backend("", device, torch.bfloat16))
    expected = caches.clone()
    torch.compiler.reset()
    out, (code,) = run_and_get_code(torch.compile(two_layers, fullgraph=True), q, caches, *rest)
    assert torch.equal(out, two_layers(q, expected, *rest)) and torch.equal(caches, expected)
    assert (
        "async_compile.triton(" not in code and "cpp_fused" not in code and "empty_strided_" + device + "((" not in code
    )


@pytest.mark.gpu
def test_a_step_replays_in_a_cuda_graph_with_new_lengths():
    q, caches, lengths, *rest = step_inputs(Backend("", "cuda", torch.bfloat16))
    two_layers(q, caches, lengths, *rest)
    expected, graph = caches.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which fails on any sync with the host
        out = two_layers(q, caches, lengths, *rest)
    for step in ([1, 1, 1], [-400, 590, 0]):
        lengths += lengths.new_tensor(step)
        graph.replay()
        assert torch.equal(out, two_layers(q, expected, lengths, *rest)) and torch.equal(caches, expected)
