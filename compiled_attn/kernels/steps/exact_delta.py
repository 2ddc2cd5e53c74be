"""Corrects each row's delta, for a gradient that is summed along the keys.

A row's score gradients add up to zero, and such a sum keeps whatever keeps them from it: the rounding of the output,
from which the backward takes dO·O. This takes that product from the weights instead.
"""

import torch
import triton
import triton.language as tl

from compiled_attn.kernels import arguments
from compiled_attn.kernels.arguments import Matrix, Scoring
from compiled_attn.kernels.steps.pre_pass import Backward, BackwardInputs, ForwardResults, load_rows, sequence_inputs
from compiled_attn.kernels.steps.tile_lists import add_tile_lists
from compiled_attn.kernels.triton_common import tuning
from compiled_attn.kernels.triton_common.launch import launch_on_scores
from compiled_attn.kernels.triton_common.scores import LOG2_E, backward_tile
from compiled_attn.kernels.triton_common.sequences import (
    first_statistic,
    is_outside,
    local_sizes,
    sequence_at,
    stationary_tile,
)
from compiled_attn.kernels.triton_common.tiles import (
    Position,
    key_head_of,
    load_tile,
    row_address,
    streamed_keys,
    streamed_tile,
)
from compiled_attn.problem.layout import Layout, padded_shape
from compiled_attn.runtime.launch import Pointer
from compiled_attn.variant.derivative import gradient
from compiled_attn.variant.expression import GRAD, KEY, QUERY, is_direct

# With a smaller sum of weights, the call has only some of a row's keys, as a step of a ring does.
_WHOLE_ROW = tl.constexpr(1 - 2**-12)


def add_exact_delta(backward: Backward) -> dict[int, Layout]:
    """If a tensor that needs a gradient is broadcast along the queries or the keys. A matrix would pay too much.

    It gives, by slot, what `add_operand_sums` would for a tensor that is added to all of a row's scores alike.
    """
    program, problem, variant = backward.program, backward.problem, backward.problem.scores.variant
    loads = list(map(variant.differentiable_load, backward.task.saved.slots))
    if all({QUERY, KEY} <= node.sources for node in loads):
        return {}
    of_rows = [node for node in loads if KEY not in node.sources and is_direct(node) and not problem.is_ragged]
    slots = [node.value for node in of_rows if gradient(variant.shown_score, node) is GRAD]
    layout = Layout.packed(torch.float32, (*padded_shape(problem.scores.shape)[:-1], 1))
    row_sums = program.allocate("row_sums", layout) if slots else None
    tiles = tuning.config_for(problem).query_gradient
    lists = add_tile_lists(program, problem, tiles.queries, tiles.keys)
    args = backward.inputs, backward.forward_results, Pointer(problem.call.sinks), Pointer(row_sums), lists
    blocks = problem.query.shape[-3] * arguments.tile_count(problem, tiles.queries)
    launch_on_scores(program, triton_attention_exact_delta, problem, tiles, blocks, args, GRAD, backward.spare_slots)
    return dict.fromkeys(slots, row_sums) if row_sums else {}


@triton.jit
def triton_attention_exact_delta(
    inputs: BackwardInputs,
    results: ForwardResults,
    sinks: tl.tensor,
    row_sums: tl.tensor,
    tile_lists: Matrix,
    call: Scoring,
    spec: tl.constexpr,
) -> None:
    head, tile = stationary_tile(call, spec.queries, False)
    sequence, first_query = sequence_at(call, head.batch), tile * spec.queries
    if is_outside(first_query, sequence.queries):
        return
    scoring = Scoring(local_sizes(call, sequence), call.scale, call.dropout, call.addressing, call.operands)
    inputs = sequence_inputs(inputs, call, head.batch, sequence)
    sizes, key_head = scoring.sizes, key_head_of(head, call.sizes)
    q = load_tile(inputs.query, head, first_query, sizes.queries, spec.queries, spec.head_dim)
    grad_o = load_tile(inputs.grad_out, head, first_query, sizes.queries, spec.queries, spec.value_dim)
    i = first_query + tl.arange(0, spec.queries)
    normaliser, delta = load_rows(inputs.rows, head, i, sizes.queries, 1, True)

    key_weight, row_sum = tl.zeros_like(delta), tl.zeros_like(delta)
    streamed = streamed_keys(tile_lists, head, tile, sizes, spec)
    for CLEAR in tl.static_range(2):
        for step in range(streamed.mixed if CLEAR else 0, streamed.total if CLEAR else streamed.mixed):
            first_key = streamed_tile(streamed, step, not CLEAR, spec) * spec.keys
            at = Position(head.outer, head.batch, head.head, i[:, None], first_key + tl.arange(0, spec.keys)[None, :])
            k = load_tile(inputs.key, key_head, first_key, sizes.keys, spec.keys, spec.head_dim, not CLEAR)
            v = load_tile(inputs.value, key_head, first_key, sizes.keys, spec.keys, spec.value_dim, not CLEAR)
            weights, _, grad_scores = backward_tile(
                (q, grad_o), (k, v), normaliser, delta, at, first_query, first_key, scoring, not CLEAR, spec
            )
            key_weight += tl.sum(weights, 1, keep_dims=True)
            row_sum += tl.sum(grad_scores, 1, keep_dims=True)

    row, exists = first_statistic(call, head, sequence) + i[:, None], i[:, None] < sizes.queries
    total_weight, excess = key_weight, row_sum
    if sinks is not None:
        sink_weight = tl.exp2((tl.load(sinks + head.head) - normaliser.row_max) * LOG2_E - normaliser.log2_sum)
        total_weight, excess = key_weight + sink_weight, row_sum - sink_weight * delta
    if results.grad_lse is not None:
        excess -= tl.load(results.grad_lse + row, exists, 0.0)
    is_corrected = exists & (total_weight > _WHOLE_ROW)
    correction = tl.where(is_corrected, excess, 0.0) / tl.where(is_corrected, total_weight, 1.0)
    if row_sums is not None:
        tl.store(row_sums + row, row_sum - key_weight * correction, exists)
    delta += correction
    tl.store(row_address(inputs.rows, head, tl.full([], 3, tl.int32)) + i[:, None], delta, is_corrected)
    tl.store(results.delta + row, delta, is_corrected)
