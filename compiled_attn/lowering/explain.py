"""`explain`: runs the pass on a model, and reports what it did."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from compiled_attn.lowering.fuse import fuse_attention, graph_modules
from compiled_attn.lowering.hook import is_on
from compiled_attn.lowering.report import Report, SiteReport


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says for each attention in `model(*args, **kwargs)` whether `torch.compile` fuses it, and if not, why.

    The result is a tuple with an entry per site, and prints as a table. An entry has the fields `source`, `module`,
    `fused`, `kernel`, `score`, `mask`, `stored`, `copied`, `reason`, `obstacle` and `advice`.

    This calls the model once. Like `torch._dynamo.explain`, it calls `torch.compiler.reset()`, so that anything
    compiled before compiles again at its next call.
    """
    sites: list[SiteReport] = []

    def collect(module: GraphModule, example_inputs: Any) -> Callable[..., Any]:
        for each in graph_modules(module):
            sites.extend(fuse_attention(each.graph))
            each.recompile()
        return module.forward

    torch.compiler.reset()
    try:
        with torch.compiler.set_stance(force_backend=collect):  # parts of the model may be compiled already
            torch.compile(model)(*args, **kwargs)
    finally:
        torch.compiler.reset()
    return Report(sites, is_pass_on=is_on())
