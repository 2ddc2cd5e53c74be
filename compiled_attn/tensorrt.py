"""Torch-TensorRT support. Importing this lets `torch_tensorrt` convert our ops; `compile` also fuses attention first.

The engine runs TensorRT's kernels, not ours.
"""

from __future__ import annotations

from typing import Any

import torch

try:
    import torch_tensorrt
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "compiled_attn.tensorrt needs torch-tensorrt, which the `tensorrt` extra installs"
    ) from error

import tensorrt  # torch_tensorrt has decided which of NVIDIA's packages this is
from torch_tensorrt.dynamo.conversion import dynamo_tensorrt_converter
from torch_tensorrt.dynamo.conversion.converter_utils import get_trt_tensor
from torch_tensorrt.dynamo.lowering._decomposition_groups import TORCH_TRT_DECOMPOSITIONS

from compiled_attn.lowering.export import additive, exported

__all__ = ["compile"]

TORCH_TRT_DECOMPOSITIONS.update(exported.decompositions(additive.lower_forward))


def compile(exported_program: torch.export.ExportedProgram, *args: Any, **options: Any) -> torch.fx.GraphModule:
    """As `torch_tensorrt.dynamo.compile`, with its attention fused. `exported_program` is left as it is."""
    program = exported.lower(exported_program, lambda peer, problem: None, additive.lower_forward)
    return torch_tensorrt.dynamo.compile(program, *args, **options)


@dynamo_tensorrt_converter(torch.ops.compiled_attn.biased_attention.default, supports_dynamic_shapes=True)
def _convert(context: Any, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    *given, is_causal = args
    query, key, value, bias = (
        None if tensor is None else get_trt_tensor(context, tensor, f"{name}_input{index}")
        for index, tensor in enumerate(given)
    )
    layer = _add_attention(context.net, query, key, value, is_causal)
    if layer is None:
        raise RuntimeError(f"TensorRT refused the attention {name}; its log says why")
    if bias is not None:
        layer.mask = bias
    layer.name, layer.decomposable = name, True  # where it has no fused kernel, it may use several
    return layer.get_output(0)


def _add_attention(network: Any, query: Any, key: Any, value: Any, is_causal: bool) -> Any:
    softmax = tensorrt.AttentionNormalizationOp.SOFTMAX
    if not hasattr(network, "add_attention_v2"):  # as in the TensorRT that goes with torch 2.11
        return network.add_attention(query, key, value, softmax, is_causal)
    mask = tensorrt.CausalMaskKind.UPPER_LEFT if is_causal else tensorrt.CausalMaskKind.NONE
    return network.add_attention_v2(query, key, value, softmax, mask)
