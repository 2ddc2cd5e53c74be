"""Compiles with the pass alone, shows the graph that it leaves, and compares its results with eager's."""

import contextlib
import re
from unittest import mock

import torch

from compiled_attn.lowering.fuse import fuse_attention
from compiled_attn.lowering.graph.dataflow import Dataflow
from compiled_attn.lowering.graph.read import name_of
from compiled_attn.torch_internals.compiler import without_autograd_caches
from compiled_attn.variant.variant import Variant
from tests.support import outputs_and_gradients

B, H, S, D = 2, 4, 24, 8
UNFUSED = ("softmax", "logsumexp", "amax", "max", "scaled_dot_product_attention", "multi_head_attention_forward")


@contextlib.contextmanager
def copying_as_on_a_gpu():
    """NumPy cannot reach its inputs, so dense ones are not copied. The graph must stay out of torch's cache."""
    with mock.patch.object(Dataflow, "is_input", return_value=False), without_autograd_caches():
        yield


class Fused:
    """`function` under the pass, then AOTAutograd, which must accept what the pass emits."""

    def __init__(self, function, dynamic=False, backend="aot_eager"):
        torch.compiler.reset()
        self.graphs, self.reports, self.backend = [], [], torch._dynamo.lookup_backend(backend)
        self.function = torch.compile(function, backend=self.compile_graph, dynamic=dynamic)

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)

    def compile_graph(self, module, inputs):
        for each in module.modules():
            if isinstance(each, torch.fx.GraphModule):
                self.reports += fuse_attention(each.graph)
                each.graph.lint()
                each.recompile()
                self.graphs.append(each.graph)
        return self.backend(module, inputs)

    def calls(self, name):
        return [
            node
            for graph in self.graphs
            for node in graph.nodes
            if node.op.startswith("call") and name_of(node) == name
        ]

    @property
    def is_fused(self):
        return bool(self.calls("attention_forward")) and not any(map(self.calls, UNFUSED))

    @property
    def variants(self):
        return "\n".join(dict.fromkeys(repr(Variant.parse(x.args[-1]).score) for x in self.calls("attention_forward")))

    @property
    def code(self):
        """A line per call, without the arguments that are None or empty, and with variants spelled out."""
        names = {}

        def show(arg):
            if isinstance(arg, torch.fx.Node):
                return re.sub(r"^l_|_$", "", arg.name.lower()) if arg.op == "placeholder" else names[arg]
            if isinstance(arg, list | tuple):
                return f"[{', '.join(map(show, arg))}]"
            return repr(Variant.parse(arg).score) if str(arg).startswith("v1 ") else str(arg)

        lines = []
        for node in self.graphs[0].nodes:
            if node.op.startswith("call"):
                names[node] = f"t{len(names)}"
                args = ", ".join(show(arg) for arg in node.args if arg is not None and arg != [])
                lines.append(f"{names[node]} = {name_of(node)}({args})")
        return "\n".join(lines)


def inputs(length=S, dtype=torch.float32):
    """q, k, v, a bias that wants a gradient, and a mask that leaves each row a key."""
    torch.manual_seed(0)
    floats = [
        torch.randn(shape, dtype=dtype).requires_grad_() for shape in [(B, H, length, D)] * 3 + [(H, length, length)]
    ]
    return [*floats, (torch.rand(B, 1, length, length) > 0.4) | (torch.arange(length) == 0)]


def assert_as_eager(fused, function, make_inputs=inputs, tolerance=2e-5):
    """Inputs are made anew for each run, and compared afterwards, since some functions write to them."""
    got_inputs, want_inputs = make_inputs(), make_inputs()
    got, want = outputs_and_gradients(fused, got_inputs, {}), outputs_and_gradients(function, want_inputs, {})
    torch.testing.assert_close((got, got_inputs), (want, want_inputs), atol=tolerance, rtol=tolerance)
    assert got["output 0"].stride() == want["output 0"].stride()


def assert_fuses(function, dynamic=False):
    fused = Fused(function, dynamic)
    assert_as_eager(fused, function)
    assert fused.is_fused, fused.reports
    return fused
