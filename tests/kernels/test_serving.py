"""Hopper's forwards for a server's step: any mix of lengths, pages of any size, and latent attention."""

import collections
import functools

import pytest
import torch

from compiled_attn import flash_kvcache
from compiled_attn.kernels.arguments import add_results
from compiled_attn.kernels.cuda.hopper.config import HopperTiles
from compiled_attn.kernels.cuda.hopper.forward.serving_schedule import ServingSchedule
from compiled_attn.kernels.plan import plan
from compiled_attn.problem.call import Cache, Call, Packed, Sequences, layouts_of
from compiled_attn.problem.device import describe_device
from compiled_attn.problem.pose import pose_problem
from compiled_attn.runtime.launch import Program
from compiled_attn.runtime.launcher import Launchers
from compiled_attn.variant.expression import SCORE
from compiled_attn.variant.variant import Variant
from tests.kernels.compile_for_gpu import problem_for
from tests.ops.ragged import eager_step, ints, paged, stale, starts
from tests.support import Backend, assert_as_accurate, widened

# A prompt's chunk, single tokens, a draft, padding, and a whole prompt.
QUERIES, KEYS, CAPACITY = (70, 1, 1, 4, 0, 33), (400, 1430, 1, 257, 50, 33), 1440


@pytest.fixture(params=["hopper-cpu-float16", pytest.param("hopper-cuda-bfloat16", marks=pytest.mark.gpu)])
def hopper(request):
    with Backend.named(request.param).forced() as backend:
        yield backend


def check_step(
    hopper, heads=(4, 2), dims=(64, 64), page_size=None, stored=None, splits=0, queries=QUERIES, keys=KEYS, **options
):
    """Slots and pages that no query sees hold NaN and -1. Values are whole numbers if they are `stored` in 8 bits."""
    query = hopper.randn(sum(queries), heads[0], dims[0], grad=False)
    caches = [hopper.randn(len(keys), heads[1], CAPACITY, dim, grad=False) for dim in dims]
    caches = [x.round() for x in caches] if stored else caches
    firsts = [
        max(length - count - options.get("window_left", length), 0) for count, length in zip(queries, keys, strict=True)
    ]
    *given, table = *(stale(x.to(stored or x.dtype), keys, firsts) for x in caches), None
    if page_size:
        *given, table = paged(given, page_size)
        for row, first in zip(table, firsts, strict=True):
            row[: first // page_size] = -1
    if "qv" in options:  # views of one cache
        given = torch.cat(given[::-1], -1).split(dims[::-1], -1)[::-1]
    descale = hopper.put(torch.ones(len(keys), heads[1]), dtype=torch.float32) if stored else None
    tables = {
        "cu_seqlens_q": starts(queries, hopper.device),
        "page_table": table,
        "k_descale": descale,
        "v_descale": descale,
    }
    results = flash_kvcache(query, *given, ints(hopper, keys), num_splits=splits, return_lse=True, **tables, **options)

    oracle = functools.partial(eager_step, queries=queries, keys=keys)
    exact = oracle(*map(widened, (query, *caches)), **{name: widened(x) for name, x in options.items()})
    assert_as_accurate(*(dict(enumerate(x)) for x in (results, oracle(query, *caches, **options), exact)), hopper.dtype)


@pytest.mark.parametrize("page_size", [None, 1, 5, 16, 480])
def test_pages_of_any_size(hopper, page_size):
    for splits in (0, 3):
        check_step(hopper, page_size=page_size, splits=splits, is_causal=True, window_left=900)


@pytest.mark.parametrize(("heads", "dims"), [((7, 1), (72, 40)), ((2, 2), (192, 128)), ((2, 1), (320, 384))], ids=str)
def test_groups_and_head_dims(hopper, heads, dims):
    slopes, sinks = hopper.put(torch.rand(2, heads[0]) / 64, dtype=torch.float32)
    check_step(hopper, heads, dims, 3, splits=2, is_causal=True, alibi_slopes=slopes, sinks=sinks, softcap=4.0)


def test_an_eight_bit_cache(hopper):
    check_step(hopper, page_size=16, stored=torch.int8, keys=(400, 430, 1, 257, 50, 33), is_causal=True, chunk_size=200)


@pytest.mark.parametrize("queries", [(3, 1), (140, 30)], ids=["packed heads", "staged"])
def test_a_mask_for_each_head(hopper, queries):
    mask = hopper.put(torch.rand(2, 4, queries[0], CAPACITY) > 0.3)
    check_step(hopper, splits=2, queries=queries, keys=(300, 200), attn_mask=mask)


@pytest.mark.parametrize(("heads", "page_size", "width"), [(16, None, 512), (128, 1, 512), (20, 32, 256)])
def test_latent_attention(hopper, heads, page_size, width):
    queries, keys = (1, 2, 0, 1), (1100, 130, 9, 0)
    options = {
        "qv": hopper.randn(4, heads, width, grad=False),
        "sinks": hopper.randn(heads, grad=False),
        "window_left": 500,
    }
    check_step(hopper, (heads, 1), (64, width), page_size, None, 0, queries, keys, is_causal=True, scale=0.3, **options)


Entry = collections.namedtuple("Entry", "sequence splits first_item")


def schedule_for(queries, keys, device):
    """The entries, for 32 query heads and 8 key heads on 132 multiprocessors."""

    def describe(query, cache, query_starts, lengths):
        call = Call(
            query,
            cache,
            cache,
            variant=Variant.of(SCORE).text,
            sequences=Sequences(Packed(query_starts), Cache(lengths)),
        )
        problem = pose_problem(layouts_of(call), describe_device(query.device)._replace(multiprocessors=132))
        program = Program(problem.scores.device)
        program.results = (
            ServingSchedule(program, problem, HopperTiles(128, 128), add_results(program, problem)).entries,
        )
        return program.bind()

    one = torch.zeros(1, device=device, dtype=torch.float16)
    query, cache = one.expand(1, 32, sum(queries), 64), one.expand(len(keys), 8, max(keys), 64)
    (entries,) = Launchers(describe)(query, cache, starts(queries, device), torch.tensor(keys, device=device).int())
    return [Entry(*row[:3]) for row in entries.tolist()]


@pytest.mark.parametrize(
    ("queries", "keys", "splits"),
    [
        ([8] * 32, [8192] * 32, [1] * 32),  # two full waves
        ([8], [32768], [16]),
        ([512] + [1] * 99, [4096] * 100, [1] * 100),
        ([4] * 8, [1024] * 7 + [65536], [1] * 7 + [26]),  # which make two full waves
        ([1] * 1030, [128, 256] * 515, [1] * 1030),
    ],
    ids=["even", "alone", "mixed", "one long", "many"],
)
def test_the_schedule_splits_only_what_would_finish_last(hopper, queries, keys, splits):
    *entries, totals = schedule_for(queries, keys, hopper.device)
    assert [entry.splits for entry in sorted(entries)] == splits
    lengths = [keys[entry.sequence] / entry.splits for entry in entries]
    assert lengths == sorted(lengths, reverse=True)
    assert totals.first_item == sum(8 * -(-count // 32) * each for count, each in zip(queries, splits, strict=True))


def test_an_unaligned_qv_is_left_to_triton():
    problem = problem_for("paged+decode+qv", "sm90", torch.bfloat16, (64, 512))
    unaligned = problem.sequences._replace(qv=problem.sequences.qv._replace(starts_aligned=False))
    assert [plan(x).name for x in (problem, problem._replace(call=problem.call._replace(sequences=unaligned)))] == [
        "hopper",
        "triton",
    ]
