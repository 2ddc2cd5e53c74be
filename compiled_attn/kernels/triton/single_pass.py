"""The whole backward in one kernel, for a call whose keys fit one tile. It reads each tensor once."""

import triton
import triton.language as tl

from compiled_attn.kernels.arguments import Matrix, Scoring
from compiled_attn.kernels.steps.pre_pass import BackwardInputs, ForwardResults, store_rows
from compiled_attn.kernels.triton_common.scores import backward_tile
from compiled_attn.kernels.triton_common.sequences import sequence_at
from compiled_attn.kernels.triton_common.tiles import Head, Position, head_at, load_tile, store_tile


@triton.jit
def triton_attention_single_pass(
    inputs: BackwardInputs,
    results: ForwardResults,
    grad_query: Matrix,
    grad_key: Matrix,
    grad_value: Matrix,
    shares: tl.tensor,
    scoring: Scoring,
    spec: tl.constexpr,
) -> None:
    """So many programs share out a key head's queries, and each stores its sums as a head of its own."""
    sizes, share = scoring.sizes, tl.program_id(0) % shares
    key_head = head_at(tl.program_id(0) // shares, sizes.batch, sizes.heads // sizes.group_size)
    first_key = tl.zeros_like(share)
    k = load_tile(inputs.key, key_head, first_key, sizes.keys, spec.keys, spec.head_dim)
    v = load_tile(inputs.value, key_head, first_key, sizes.keys, spec.keys, spec.value_dim)
    totals = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)

    tiles = tl.cdiv(sizes.queries, spec.queries)
    for turn in tl.range(tl.cdiv(sizes.group_size * tiles - share, shares), num_stages=spec.stages, disable_licm=True):
        step = share + turn * shares
        head = Head(key_head.outer, key_head.batch, key_head.head * sizes.group_size + step // tiles)
        first_query = step % tiles * spec.queries
        totals = add_query_tile(totals, inputs, results, grad_query, k, v, head, first_query, scoring, spec)[0]

    own = Head(key_head.outer, key_head.batch, key_head.head * shares + share)
    store_tile(grad_key, own, first_key, sizes.keys, totals[0] * scoring.scale, spec.head_dim)
    store_tile(grad_value, own, first_key, sizes.keys, totals[1] * scoring.dropout.keep_scale, spec.value_dim)


@triton.jit
def add_query_tile(
    totals: tl.tuple,
    inputs: BackwardInputs,
    results: ForwardResults,
    grad_query: Matrix,
    k: tl.tensor,
    v: tl.tensor,
    head: Head,
    first_query: tl.tensor,
    scoring: Scoring,
    spec: tl.constexpr,
) -> tuple[tuple[tl.tensor, tl.tensor], tl.tensor]:
    """Stores those queries' gradient. Gives the new `totals` of `k` and `v`, and the scores' gradient."""
    sizes, sequence = scoring.sizes, sequence_at(scoring, head.batch)
    i, j = first_query + tl.arange(0, spec.queries), tl.arange(0, spec.keys)
    at = Position(head.outer, head.batch, head.head, i[:, None], j[None, :])
    q = load_tile(inputs.query, head, first_query, sizes.queries, spec.queries, spec.head_dim)
    grad_o = load_tile(inputs.grad_out, head, first_query, sizes.queries, spec.queries, spec.value_dim)
    normaliser, delta = store_rows(inputs.rows, results, grad_o, head, first_query, scoring, sequence, spec)
    first_key = tl.zeros_like(first_query)
    _, weights, grad_scores = backward_tile(
        (q, grad_o), (k, v), normaliser, delta, at, first_query, first_key, scoring, True, spec
    )
    rounded = grad_scores.to(q.dtype)
    value_total, key_total = tl.dot(weights.to(q.dtype).T, grad_o, totals[1]), tl.dot(rounded.T, q, totals[0])
    store_tile(grad_query, head, first_query, sizes.queries, tl.dot(rounded, k) * scoring.scale, spec.head_dim)
    return (key_total, value_total), grad_scores
