"""The graph that TensorRT is given, run in PyTorch; and, where Torch-TensorRT is installed, the engine."""

import functools
import importlib.util
from unittest import mock

import pytest
import torch
from support import assert_as_accurate, eager_attention, widened
from test_export import our_ops

import compiled_attn
from compiled_attn.lowering import additive, exported

needs_tensorrt = pytest.mark.skipif(not importlib.util.find_spec("torch_tensorrt"), reason="needs Torch-TensorRT")


def written_out(q, k, v, keep, bias):
    i, j = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
    mask = torch.where((j <= i[:, None]) & keep, 0.0, -1e30)
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return (q @ k.mT / 8 + mask).softmax(-1).to(v.dtype) @ v


def calling(options):
    return lambda attend, q, k, v, keep, bias: attend(q, k, v, **options(keep, bias))


# Each takes the op or its oracle. With True, TensorRT's attention layer can express it.
CASES = {
    "plain": (calling(lambda keep, bias: {}), True),
    "causal": (calling(lambda keep, bias: {"is_causal": True}), True),
    "bottom right": (calling(lambda keep, bias: {"is_causal": True, "align": "bottom_right"}), True),
    "padding and bias": (calling(lambda keep, bias: {"attn_mask": keep, "bias": bias, "is_causal": True}), True),
    "window": (calling(lambda keep, bias: {"window_left": 9, "window_right": 2, "chunk_size": 16}), True),
    "alibi": (calling(lambda keep, bias: {"alibi_slopes": bias[:, 0, 0].abs()}), True),
    "softcap and sinks": (calling(lambda keep, bias: {"softcap": 5.0, "sinks": bias[:, 0, 0]}), False),
    "written out": (lambda attend, *args: written_out(*args), True),
}


class Model(torch.nn.Module):
    def __init__(self, name, attend=compiled_attn.flash):
        super().__init__()
        self.case = functools.partial(CASES[name][0], attend)

    def forward(self, q, k, v, keep, bias):
        return self.case(q, k, v, keep, bias)


def example(batch, queries, keys, device="cpu"):
    """Padded on the left, so that some queries see no key."""
    shapes = (batch, 4, queries, 64), (batch, 2, keys, 64), (batch, 2, keys, 64), (4, queries, keys)
    q, k, v, bias = (torch.randn(shape).to(device, torch.float16) for shape in shapes)
    return q, k, v, (torch.arange(keys) >= 5 * torch.arange(batch)[:, None])[:, None, None].to(device), bias


def export(name, device="cpu"):
    batch, queries, keys = [torch.export.Dim.DYNAMIC(min=2, max=128)] * 3
    shapes = {0: batch, 2: queries}, {0: batch, 2: keys}, {0: batch, 2: keys}, {0: batch, 3: keys}
    shapes += ({1: queries, 2: keys},)
    return torch.export.export(Model(name), example(3, 24, 40, device), dynamic_shapes=shapes)


def assert_right(model, name, device="cpu"):
    oracle = Model(name, lambda *args, **options: eager_attention(*args, **options)[0])
    for sizes in ((3, 33, 50), (2, 47, 21)):
        args = example(*sizes, device)
        got, eager, exact = model(*args), oracle(*args), oracle(*map(widened, args))
        assert_as_accurate({"out": got}, {"out": eager}, {"out": exact}, torch.float16)


@pytest.mark.parametrize("name", CASES)
def test_the_lowered_graph(name):
    program = exported.lower(export(name), lambda *_: None, additive.lower_forward)
    assert our_ops(program) == ({"biased_attention"} if CASES[name][1] else set())
    assert_right(program.module(), name)


class Built(BaseException):
    """Ends a compilation before it loads the engine."""


@pytest.fixture
def tensorrt_without_a_gpu(monkeypatch):
    """TensorRT for RTX can build an engine without one."""
    answers = {
        "get_device_capability": (8, 9),
        "current_device": 0,
        "get_device_name": "",
        "mem_get_info": (2**33,) * 2,
    }
    for function, answer in answers.items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: mock.Mock(major=8, minor=9))
    ours = importlib.import_module("compiled_attn.tensorrt")

    def build(builder, network, config, serialize=ours.tensorrt.Builder.build_serialized_network):
        raise Built(
            [network[index].type.name for index in range(len(network))],
            serialize(builder, network, config),
        )

    monkeypatch.setattr(ours.tensorrt.Builder, "build_serialized_network", build)
    return ours


@needs_tensorrt
@pytest.mark.skipif(torch.cuda.is_available(), reason="the next test builds and runs them")
@pytest.mark.parametrize("name", CASES)
def test_one_engine_is_built(tensorrt_without_a_gpu, name):
    ours = tensorrt_without_a_gpu
    compile_program = ours.compile if name == "written out" else ours.torch_tensorrt.dynamo.compile
    with pytest.raises(Built) as built:
        compile_program(export(name), example(3, 24, 40), require_full_compilation=True, min_block_size=1)
    layers, engine = built.value.args
    assert engine.nbytes
    assert layers.count("ATTENTION_OUTPUT") == CASES[name][1]


@needs_tensorrt
@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_engine(name):
    import compiled_attn.tensorrt

    options = {"require_full_compilation": True, "min_block_size": 1}
    assert_right(
        compiled_attn.tensorrt.compile(export(name, "cuda"), example(3, 24, 40, "cuda"), **options), name, "cuda"
    )
