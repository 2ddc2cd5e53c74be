"""Wrong tables that only a GPU can see: NaN for the rows concerned, and an error at the next call.

Under compute-sanitizer, these also show that nothing outside the tensors is touched.
"""

import contextlib
import functools

import pytest
import torch

from compiled_attn import flash_kvcache, flash_varlen, merge
from compiled_attn.kernels import table_values
from compiled_attn.runtime import faults
from tests.ops.ragged import FP8, ints, paged, starts, unchecked, unpaged
from tests.support import Backend, outputs_and_gradients, run_python

pytestmark = pytest.mark.interpreted_once


@pytest.fixture(autouse=True)
def as_by_default(default_settings, request):
    """A CPU checks at once, so there the kernels are left to themselves by a patch."""
    with contextlib.nullcontext() if request.node.get_closest_marker("gpu") else unchecked():
        yield


def next_call(device):
    """After the GPU has done what it was given."""
    if device == "cuda":
        torch.cuda.synchronize()
    merge(torch.ones(2, 1, 8, device=device), torch.ones(2, 1, device=device))


@contextlib.contextmanager
def reported(backend, message):
    """The call after the block raises, and the one after that does not."""
    with pytest.MonkeyPatch.context() as patches:  # or a fault might surface in a later op of the block
        patches.setattr(faults, "raise_reported", lambda device: None)
        yield
    with pytest.raises(ValueError, match=message):
        next_call(backend.device)
    next_call(backend.device)


def cached_call(backend, queries, page_size=16):
    """Three sequences with room for 96 keys."""
    query, *caches = (backend.randn(3, 2, rows, 64, grad=False) for rows in (queries, 96, 96))
    *caches, table = paged(caches, page_size) if page_size else (*caches, None)
    call = {"query": query, "key_cache": caches[0], "value_cache": caches[1], "page_table": table}
    return call | {"cache_seqlens": ints(backend, [50, 60, 70]), "return_lse": True}


def with_entry(table, index, value):
    table = table.clone()
    table[index] = value
    return table


WRONG_READS = {
    "cache_seqlens past the end": lambda b, call: {"cache_seqlens": ints(b, [50, 97, 70])},
    "cache_seqlens below 0": lambda b, call: {"cache_seqlens": ints(b, [50, -(2**31), 70])},
    "cache_seqlens beyond 32 bits": lambda b, call: {"cache_seqlens": b.put(torch.tensor([50, 2**32 + 5, 70]))},
    "cache_leftpad": lambda b, call: {"cache_leftpad": ints(b, [0, 61, 0])},
    "cache_batch_idx": lambda b, call: {"cache_batch_idx": ints(b, [0, 2**30, 2])},
    "page_table of -1": lambda b, call: {"page_table": with_entry(call["page_table"], (1, 3), -1)},
    "page_table past the end": lambda b, call: {"page_table": with_entry(call["page_table"], (1, 0), 18)},
    "attn_mask": lambda b, call: {"attn_mask": b.put(torch.ones(80) > 0), "cache_seqlens": ints(b, [50, 81, 70])},
}


def assert_only_faulty(results, clean, is_faulty):
    for got, want in zip(results, clean, strict=True):
        assert got[is_faulty].isnan().all()
        torch.testing.assert_close(got[~is_faulty], want[~is_faulty])


@pytest.mark.parametrize(("queries", "splits"), [(1, 0), (1, 3), (40, 0)])
@pytest.mark.parametrize("name", WRONG_READS)
def test_a_wrong_table_of_a_cache(backend, name, queries, splits):
    call = cached_call(backend, queries) | {"num_splits": splits}
    wrong = call | WRONG_READS[name](backend, call)
    if "cache_leftpad" in wrong:  # it decides which kernel runs, and so the rounding
        call["cache_leftpad"] = ints(backend, [0, 0, 0])
    clean = flash_kvcache(**call, attn_mask=wrong.get("attn_mask"))
    with reported(backend, f"{name.split()[0]} .* sequence 1"):
        results = flash_kvcache(**wrong)
    assert_only_faulty(results, clean, torch.arange(3) == 1)


def test_a_wrong_page_far_into_a_long_table(backend):
    query, cache = backend.randn(2, 1, 20, 16, grad=False), backend.randn(4, 1, 1, 16, grad=False)
    table = with_entry(ints(backend, [[0] * 2100] * 2), (1, 2090), 4)
    with reported(backend, "page_table .* sequence 1"):
        out = flash_kvcache(query, cache, cache, None, page_table=table, window_left=40)
    assert out[0].isfinite().all() and out[1, :, -1].isnan().all()


@pytest.mark.parametrize("queries", [1, 40])
def test_a_wrong_descale(backend, queries):
    call, descale = cached_call(backend, queries, None), backend.put(torch.ones(3, 2), dtype=torch.float32)
    call |= {name: call[name].to(FP8) for name in ("key_cache", "value_cache")} | {"v_descale": descale}
    clean = flash_kvcache(**call)
    with reported(backend, "v_descale must be finite and not negative.* sequence 2"):
        results = flash_kvcache(**call | {"v_descale": with_entry(descale, 2, -1)})
    assert_only_faulty(results, clean, torch.arange(3) == 2)


def test_a_schedule_that_falls(backend):
    query, cache = backend.randn(3, 1, 1, 16, grad=False), backend.randn(3, 1, 800, 16, grad=False)
    with reported(backend, "scheduler_metadata"):
        out = flash_kvcache(query, cache, cache, 600, scheduler_metadata=ints(backend, [9, -1, 2**30, 0]))
    assert out.isnan().all()


@pytest.mark.parametrize("hint", [1, None])
@pytest.mark.parametrize("is_checked", [False, True])
def test_padding_is_no_fault(backend, hint, is_checked, monkeypatch):
    """The second sequence has no query, and the third no key."""
    call = cached_call(backend, 1)
    call |= {"query": call["query"][::2, :, 0], "cu_seqlens_q": starts([1, 0, 1], backend.device), "max_seqlen_q": hint}
    clean = flash_kvcache(**call)[0]
    wrong = {"cache_seqlens": [50, -5, 0], "cache_batch_idx": [0, 9, -1], "cache_leftpad": [0, -1, 7]}
    call |= {name: ints(backend, values) for name, values in wrong.items()}
    with monkeypatch.context() as patches:
        patches.setattr(table_values, "are_checked", lambda device: is_checked)
        out = flash_kvcache(**call | {"page_table": with_entry(call["page_table"], slice(1, 3), -1)})[0]
    next_call(backend.device)
    torch.testing.assert_close(out, with_entry(clean, 1, 0))


@pytest.mark.parametrize("is_checked", [False, True])
def test_a_sequence_that_stays_empty_is_padding(backend, is_checked, monkeypatch):
    call, (key, value) = cached_call(backend, 1), backend.randn(2, 3, 2, 1, 64, grad=False)
    cos, sin = backend.randn(2, 96, 8, grad=False)
    call |= {"key": key, "value": value, "rotary_cos": cos, "rotary_sin": sin}
    clean, caches = flash_kvcache(**call)[0], [call[name].clone() for name in ("key_cache", "value_cache")]
    call |= {"cache_seqlens": ints(backend, [50, -1, 70]), "page_table": with_entry(call["page_table"], 1, -1)}
    with monkeypatch.context() as patches:
        patches.setattr(table_values, "are_checked", lambda device: is_checked)
        out = flash_kvcache(**call)[0]
    next_call(backend.device)
    torch.testing.assert_close(out, with_entry(clean, 1, 0))
    torch.testing.assert_close([call["key_cache"], call["value_cache"]], caches, atol=0, rtol=0)


WRONG_APPENDS = {
    "cache_seqlens without room": lambda b, call: {"cache_seqlens": ints(b, [50, 94, 70])},
    "cache_seqlens below 0": lambda b, call: {"cache_seqlens": ints(b, [50, -2, 70])},
    "cache_seqlens that cancel the new keys": lambda b, call: {
        "cache_seqlens": ints(b, [50, -call["key"].shape[2], 70])
    },
    "cache_seqlens that would wrap": lambda b, call: {"cache_seqlens": ints(b, [50, 2**31 - 1, 70])},
    "cache_batch_idx": lambda b, call: {"cache_batch_idx": ints(b, [0, -1, 2])},
    "page_table": lambda b, call: {"page_table": with_entry(call["page_table"], (1, 3), -1)},
    "rotary_seqlens": lambda b, call: {"rotary_seqlens": ints(b, [50, 98, 70])},
}


@pytest.mark.parametrize("name", WRONG_APPENDS)
def test_an_append_without_a_slot_writes_nothing(backend, name):
    call, angles = cached_call(backend, 3), torch.rand(100, 8)
    call |= {"key": call["query"], "value": call["query"], "rotary_seqlens": call["cache_seqlens"]}
    call |= {"rotary_cos": backend.put(angles.cos()), "rotary_sin": backend.put(angles.sin())}
    before, right = (call | {name: call[name].clone() for name in ("key_cache", "value_cache")} for _ in range(2))
    clean = flash_kvcache(**right)
    with reported(backend, f"{name.split()[0]}.* sequence 1"):
        results = flash_kvcache(**call | WRONG_APPENDS[name](backend, call))
    assert_only_faulty(results, clean, torch.arange(3) == 1)
    for cache in ("key_cache", "value_cache"):
        got, old, new = (unpaged(each[cache], call["page_table"]) for each in (call, before, right))
        assert torch.equal(got, with_entry(new, 1, old[1]))


def test_new_keys_whose_starts_fall(backend):
    call, new = cached_call(backend, 1), backend.randn(6, 2, 64, grad=False)
    with reported(backend, "cu_seqlens_k_new"):
        out, _ = flash_kvcache(**call, key=new, value=new, cu_seqlens_k_new=ints(backend, [0, 5, 2, 6]))
    assert out.isnan().all()


@pytest.mark.parametrize("hint", [None, 1])
@pytest.mark.parametrize(
    ("name", "values", "faulty_rows"),
    [
        ("cu_seqlens_q", [0, 20, 50, 2**30], slice(50, 90)),
        ("cu_seqlens_q", [-5, 20, 50, 90], slice(20)),
        ("cu_seqlens_q", [0, 60, 50, 90], slice(90)),
        ("cu_seqlens_k", [0, 20, 50, 91], slice(50, 90)),
        ("cu_seqlens_k", [80, 50, 0, -(2**31)], slice(90)),
        ("seqused_q", [20, -1, 40], slice(20, 50)),
        ("seqused_k", [20, 2**31 - 1, 40], slice(20, 50)),
    ],
    ids=str,
)
def test_a_wrong_table_of_packed_sequences(backend, name, values, faulty_rows, hint):
    inputs = [backend.randn(90, 1, 64) for _ in range(3)]
    tables = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), starts([20, 30, 40], backend.device))
    attend = functools.partial(outputs_and_gradients, functools.partial(flash_varlen, max_seqlen_q=hint), inputs)
    clean = attend(tables)
    with reported(backend, name):
        results = attend(tables | {name: ints(backend, values)})
    is_faulty = with_entry(torch.zeros(90, dtype=torch.bool), faulty_rows, True)
    assert_only_faulty([results.pop("output 0")], [clean.pop("output 0")], is_faulty)
    for key, grad in results.items():
        torch.testing.assert_close(grad[~is_faulty], clean[key][~is_faulty])


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("name", ["hopper-cuda-bfloat16", "triton-cuda-bfloat16", "reference-cuda-float32"])
def test_a_replayed_graph_reports_too(name, queries):
    with Backend.named(name).forced() as backend:
        call, graph = cached_call(backend, queries), torch.cuda.CUDAGraph()
        call |= {"key": call["query"][:, :, :1], "value": call["query"][:, :, :1]}
        clean = flash_kvcache(**call)
        with torch.cuda.graph(graph):  # which fails on any sync with the host
            results = flash_kvcache(**call)
    call["cache_seqlens"][2] = 96
    with reported(backend, "cache_seqlens .* sequence 2"):
        graph.replay()
    assert_only_faulty(results, clean, torch.arange(3) == 2)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["hopper", "reference"])
def test_a_process_may_make_its_first_call_while_capturing(kernel):
    script = f"""if True:
        import pytest, torch, compiled_attn
        x, lengths = torch.ones(2, 2, 64, 64, device="cuda", dtype=torch.bfloat16), torch.tensor([9, 65], device="cuda")
        graph, _ = torch.cuda.CUDAGraph(), x.float() @ x.float()  # cuBLAS cannot start while capturing
        with torch.cuda.graph(graph), compiled_attn.use_kernel("{kernel}"):
            out = compiled_attn.flash_kvcache(x[:, :, :1], x, x, lengths)
        graph.replay()
        assert (out[0] == 1).all() and out[1].isnan().all()
        with pytest.raises(ValueError, match="cache_seqlens"):
            compiled_attn.flash(x, x, x)
    """
    run_python("-c", script)
