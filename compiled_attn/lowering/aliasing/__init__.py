"""Steps around AOTAutograd, which mishandles inputs that are views. They apply only to graphs that call our ops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.backends import common
from torch.fx import GraphModule

from compiled_attn.lowering.aliasing.caches import guard_places, separate_caches
from compiled_attn.lowering.aliasing.saved import saving_inputs
from compiled_attn.ops.registration import is_inductor_tracing


def install() -> None:
    """No hook of torch's can change the example inputs, or amend a partition without replacing the user's own."""
    theirs: Any = common.aot_module_simplified

    @functools.wraps(theirs)
    def aot_module_simplified(module: Any, inputs: Sequence[Any], *args: Any, **options: Any) -> Any:
        if is_inductor_tracing() and "partition_fn" in options:
            options["partition_fn"] = saving_inputs(options["partition_fn"])
        context: Any = torch._guards.TracingContext.try_get()
        if context is None or context.fake_mode is None or not isinstance(module, GraphModule):
            return theirs(module, inputs, *args, **options)
        stand_ins, entangled = separate_caches(module, context.fake_mode, is_inductor_tracing())
        if stand_ins:
            inputs = [
                stand_ins.get(*each) for each in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
            ]
        if not entangled:
            return theirs(module, inputs, *args, **options)
        guard_places(entangled)
        with torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
            return theirs(module, inputs, *args, **options)  # their keys leave out the offsets too

    common.aot_module_simplified = aot_module_simplified  # type: ignore[assignment]
