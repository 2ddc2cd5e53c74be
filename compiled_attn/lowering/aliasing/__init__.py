"""Steps around AOTAutograd, which mishandles inputs that are views. They apply only to graphs that call our ops."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from compiled_attn.lowering.aliasing.caches import guard_places, separate_caches
from compiled_attn.lowering.aliasing.history import keeping_history
from compiled_attn.lowering.aliasing.saved import saving_inputs
from compiled_attn.torch_internals.compiler import (
    dynamo_backends,
    is_inductor_tracing,
    tracing_fake_mode,
    without_autograd_caches,
)


def install() -> None:
    """No hook of torch's can change the example inputs, or amend a partition without replacing the user's own."""
    theirs: Any = dynamo_backends.aot_module_simplified

    @functools.wraps(theirs)
    def aot_module_simplified(module: Any, inputs: Sequence[Any], *args: Any, **options: Any) -> Any:
        if is_inductor_tracing() and "partition_fn" in options:
            options["partition_fn"] = saving_inputs(options["partition_fn"])
        if (fake_mode := tracing_fake_mode()) is None or not isinstance(module, GraphModule):
            return theirs(module, inputs, *args, **options)
        stand_ins, entangled = separate_caches(module, fake_mode, is_inductor_tracing())
        if stand_ins:
            inputs = [
                stand_ins.get(*each) for each in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
            ]
        guard_places(entangled)
        with without_autograd_caches() if entangled else contextlib.nullcontext():  # their keys leave out the offsets
            return keeping_history(module)(theirs(module, inputs, *args, **options))

    dynamo_backends.aot_module_simplified = aot_module_simplified  # type: ignore[assignment]
