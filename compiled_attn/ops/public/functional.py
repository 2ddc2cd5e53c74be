"""The public ops as typed, documented functions."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from compiled_attn.ops.public import composite


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    chunk_size: int | None = None,
    align: Literal["top_left", "bottom_right"] = "top_left",
) -> Tensor:
    """Fused attention. Up to `enable_gqa`, a drop-in for `F.scaled_dot_product_attention`.

    The score of query `i` and key `j` is, in float32 and in this order: `scale * q·k`;
    `softcap * tanh(score / softcap)`; `- slope * |i - j|`; `+ bias`; `+ attn_mask` if that is floating.
    A row that sees no key gives zeros.

    Args:
        query: `(..., H, L, D)`. Leading dimensions broadcast, and any strides work. Or all three are jagged.
        key: `(..., Hkv, S, D)`, where `Hkv` divides `H`. Query head `h` reads key head `h // (H // Hkv)`.
        value: `(..., Hkv, S, Dv)`.
        attn_mask: Broadcasts to `(..., H, L, S)`. Boolean, where true is visible, or floating, to be added.
            Or one of torch's `CausalBias` objects.
        dropout_p: The probability of dropping a weight. Follows `torch.manual_seed`.
        is_causal: Shows only keys with `j <= i`.
        scale: `1 / sqrt(D)` by default.
        enable_gqa: Ignored; grouped heads always work.
        bias: Broadcasts to `(..., H, L, S)`, and keeps its own dtype.
        softcap: A soft bound on the scaled product.
        alibi_slopes: `(H,)` or `(..., H)`.
        sinks: `(H,)`: one more logit per row, which joins the softmax and has no value.
        window_left: Shows only keys with `i - window_left <= j`.
        window_right: Shows only keys with `j <= i + window_right`.
        chunk_size: Shows only keys with `i // chunk_size == j // chunk_size`.
        align: `i` is the row's number for "top_left", and that plus `S - L` for "bottom_right".

    Returns:
        `(..., H, L, Dv)`. Gradients reach every floating tensor argument.
    """
    return composite.flash(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, bias, softcap, alibi_slopes, sinks,
        window_left, window_right, chunk_size, align,
    )  # fmt: skip


def flash_with_lse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    chunk_size: int | None = None,
    align: Literal["top_left", "bottom_right"] = "top_left",
) -> tuple[Tensor, Tensor]:
    """`flash`, and each row's log-sum-exp; both are differentiable.

    The log-sum-exp is `(..., H, L)`, a natural logarithm in float32 (float64 for float64 inputs). It includes the
    sink, and is `-inf` for a row with neither a key nor a sink.
    """
    return composite.flash_with_lse(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, bias, softcap, alibi_slopes, sinks,
        window_left, window_right, chunk_size, align,
    )  # fmt: skip
