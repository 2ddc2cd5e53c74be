"""Kernels for many sequences that each fit one tile.

A program keeps to one head and takes a share of the batch in turn. So it loads the next sequence while it computes
one, and adds up the gradient of a bias that they share in its registers.
"""

import triton
import triton.language as tl

from compiled_attn.kernels.arguments import Matrix, Results, Scoring
from compiled_attn.kernels.steps.pre_pass import BackwardInputs, ForwardResults
from compiled_attn.kernels.triton.forward import exponentiate, start_softmax, store_results
from compiled_attn.kernels.triton.single_pass import add_query_tile
from compiled_attn.kernels.triton_common.dropout import keep_mask
from compiled_attn.kernels.triton_common.scores import apply_variant, products_of
from compiled_attn.kernels.triton_common.sequences import sequence_at
from compiled_attn.kernels.triton_common.tiles import Head, Position, load_tile, row_address, store_tile


@triton.jit
def triton_attention_tiny_forward(
    query: Matrix, key: Matrix, value: Matrix, results: Results, sinks: tl.tensor, scoring: Scoring, spec: tl.constexpr
) -> None:
    sizes = scoring.sizes
    own_head, share, shares = _own_share(sizes.heads)
    first, i, j = tl.zeros_like(share), tl.arange(0, spec.queries), tl.arange(0, spec.keys)
    first_max, first_sum = start_softmax(sinks, own_head, spec)
    for flat in tl.range(share, sizes.outer * sizes.batch, shares, num_stages=spec.stages, disable_licm=True):
        head = Head(flat // sizes.batch, flat % sizes.batch, own_head)
        at = Position(head.outer, head.batch, head.head, i[:, None], j[None, :])
        q = load_tile(query, head, first, sizes.queries, spec.queries, spec.head_dim)
        k = load_tile(key, head, first, sizes.keys, spec.keys, spec.head_dim)
        v = load_tile(value, head, first, sizes.keys, spec.keys, spec.value_dim)
        scores = apply_variant(products_of(q, k, spec), at, scoring, True, spec)
        if spec.reads_matrix:  # an empty product keeps Triton from taking the softmax in that load's slow layout
            scores = tl.dot(tl.zeros([spec.queries, 16], k.dtype), tl.zeros([16, spec.keys], k.dtype), scores)
        weights, row_max, correction = exponentiate(scores, first_max)
        row_sum = first_sum * correction + tl.sum(weights, 1)
        if scoring.dropout.seed is not None:
            weights = tl.where(keep_mask(at, first, first, scoring), weights, 0.0)
        total = tl.dot(weights.to(v.dtype), v)
        store_results(results, total, row_max, row_sum, head, first, scoring, sequence_at(scoring, head.batch), spec)


@triton.jit
def triton_attention_tiny_backward(
    inputs: BackwardInputs,
    results: ForwardResults,
    grad_query: Matrix,
    grad_key: Matrix,
    grad_value: Matrix,
    bias_sums: Matrix,
    scoring: Scoring,
    spec: tl.constexpr,
) -> None:
    """`bias_sums`, if there are any, have a row of the batch for each share."""
    sizes = scoring.sizes
    own_head, share, shares = _own_share(sizes.heads)
    first, bias_total = tl.zeros_like(share), tl.zeros([spec.queries, spec.keys], tl.float32)
    for flat in tl.range(share, sizes.outer * sizes.batch, shares, num_stages=spec.stages, disable_licm=True):
        head = Head(flat // sizes.batch, flat % sizes.batch, own_head)
        k = load_tile(inputs.key, head, first, sizes.keys, spec.keys, spec.head_dim)
        v = load_tile(inputs.value, head, first, sizes.keys, spec.keys, spec.value_dim)
        zeros = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
        totals, grad_scores = add_query_tile(zeros, inputs, results, grad_query, k, v, head, first, scoring, spec)
        bias_total += grad_scores
        store_tile(grad_key, head, first, sizes.keys, totals[0] * scoring.scale, spec.head_dim)
        store_tile(grad_value, head, first, sizes.keys, totals[1] * scoring.dropout.keep_scale, spec.value_dim)
    if bias_sums.data is not None:
        i, j = tl.arange(0, spec.queries)[:, None], tl.arange(0, spec.keys)[None, :]
        own = Head(first, share, own_head)
        tl.store(row_address(bias_sums, own, i) + j, bias_total, (i < sizes.queries) & (j < sizes.keys))


@triton.jit
def _own_share(heads: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The program's head, its share, and the count of shares. Neighbours have heads that are adjacent in memory."""
    return tl.program_id(0) % heads, tl.program_id(0) // heads, tl.num_programs(0) // heads
