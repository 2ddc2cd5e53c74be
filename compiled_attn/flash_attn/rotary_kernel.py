"""A rotary embedding in one pass over memory, where torch's own ops would take five."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PAIRS_PER_BLOCK = 1024


def turn(x: Tensor, out: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    """`x` and `out`, which may be the same, are `([batch,] length, heads, dim)`. The angles broadcast to the tokens."""
    x, out = (tensor if tensor.ndim == 4 else tensor[None] for tensor in (x, out))
    (batch, length, heads, _), pairs = x.shape, cos.shape[-1]
    if not batch * length * heads * pairs:
        return
    cos, sin = (table.contiguous().expand(batch, length, pairs) for table in (cos, sin))
    columns = triton.next_power_of_2(pairs)
    rows = max(_PAIRS_PER_BLOCK // columns, 1)
    with torch.cuda.device_of(x):
        triton_rotary[(triton.cdiv(batch * length * heads, rows),)](
            x, out, cos, sin, *x.stride(), *out.stride(), cos.stride(0), batch, length,
            HEADS=heads, PAIRS=pairs, INTERLEAVED=interleaved, ROWS=rows, COLUMNS=columns,
        )  # fmt: skip


@triton.jit(do_not_specialize=["batches", "length"])
def triton_rotary(
    x: tl.tensor, out: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    x_batch: tl.tensor, x_token: tl.tensor, x_head: tl.tensor, x_column: tl.tensor,
    out_batch: tl.tensor, out_token: tl.tensor, out_head: tl.tensor, out_column: tl.tensor,
    table_batch: tl.tensor, batches: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one head of one token."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    batch, token, head = row // HEADS // length, row // HEADS % length, row % HEADS
    x += batch * x_batch + token * x_token + head * x_head
    out += batch * out_batch + token * out_token + head * out_head
    pair = tl.arange(0, COLUMNS)[None, :]
    exists = (batch < batches) & (pair < PAIRS)
    angle = batch * table_batch + token * PAIRS + pair
    cosine, sine = tl.load(cos + angle, exists).to(tl.float32), tl.load(sin + angle, exists).to(tl.float32)

    if INTERLEAVED:  # neighbours travel together, in wide loads and stores
        column = tl.arange(0, 2 * COLUMNS)[None, :]
        both_exist = (batch < batches) & (column < 2 * PAIRS)
        first, second = tl.split(tl.load(x + column * x_column, both_exist).to(tl.float32).reshape(ROWS, COLUMNS, 2))
        turned = tl.join(first * cosine - second * sine, first * sine + second * cosine)
        tl.store(out + column * out_column, turned.reshape(ROWS, 2 * COLUMNS), both_exist)
    else:
        first = tl.load(x + pair * x_column, exists).to(tl.float32)
        second = tl.load(x + (pair + PAIRS) * x_column, exists).to(tl.float32)
        tl.store(out + pair * out_column, first * cosine - second * sine, exists)
        tl.store(out + (pair + PAIRS) * out_column, first * sine + second * cosine, exists)
