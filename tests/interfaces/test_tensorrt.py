"""The graph that TensorRT is given, run in PyTorch; and, where Torch-TensorRT is installed, the engine."""

import functools
import importlib.util
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import compiled_attn
from compiled_attn.lowering.export import additive, exported
from tests.lowering.export.test_export import our_ops
from tests.support import assert_as_accurate, eager_attention, widened

needs_tensorrt = pytest.mark.skipif(not importlib.util.find_spec("torch_tensorrt"), reason="needs Torch-TensorRT")


def written_out(q, k, v, keep, bias):
    i, j = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
    mask = torch.where((j <= i[:, None]) & keep, 0.0, -1e30)
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return (q @ k.mT / 8 + mask).softmax(-1).to(v.dtype) @ v


def filled(q, k, v, keep, bias):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return (q @ k.mT / 8 + bias).masked_fill(~keep, -65504).softmax(-1) @ v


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
    "written out with a fill": (lambda attend, *args: filled(*args), True),
    "wider bias": (calling(lambda keep, bias: {"bias": bias.float()}), False),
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


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.fixture
def lowered(default_settings):
    """Runs a function as TensorRT's attention layer would."""

    def run(function, *args, uses_the_layer=True):
        program = exported.lower(torch.export.export(Calling(function), args), lambda *_: None, additive.lower_forward)
        assert our_ops(program) == ({"biased_attention"} if uses_the_layer else set())
        return program.module()(*args)

    return run


@pytest.mark.parametrize("fill", [None, -math.inf, -1e9])
def test_the_product_makes_up_for_a_large_bias(lowered, fill):
    """Gaussian attention over pixel positions, with a window of the nearest."""

    def attend(q, k, v):
        scores, i = torch.baddbmm(-(k * k).sum(-1)[:, None], q, k.mT, alpha=2), torch.arange(512)
        return (scores if fill is None else scores.masked_fill((i - i[:, None] + 2).abs() > 2, fill)).softmax(-1) @ v

    x, v = F.pad(torch.arange(512.0)[None, :, None], (0, 15)), torch.randn(1, 512, 16)
    torch.testing.assert_close(lowered(attend, x, x.clone(), v), attend(x, x, v))


@pytest.mark.parametrize(
    ("dtype", "fill", "products", "winner", "uses_the_layer"),
    [
        (torch.float32, -1e5, [-2e5, 0], 1, False),
        (torch.float16, -60000, [-62464, 0], 1, False),
        (torch.float16, -65504, [-40960, 40960], 0, True),
    ],
)
def test_a_fill_replaces_its_product(lowered, dtype, fill, products, winner, uses_the_layer):
    def attend(q, k, v, hidden):
        return (q @ k.mT).masked_fill(hidden, fill).softmax(-1) @ v

    q, v = torch.eye(1, 8, dtype=dtype).repeat(1, 2, 1), torch.randn(1, 2, 8, dtype=dtype)
    k = torch.tensor(products, dtype=dtype)[:, None] * q
    out = lowered(attend, q, k, v, torch.tensor([False, True]), uses_the_layer=uses_the_layer)
    torch.testing.assert_close(out[0, 0], v[0, winner])


@pytest.mark.parametrize(
    ("dtype", "products", "bias", "winner"),
    [
        (torch.float16, [0, 62464], [0, -61440], 1),
        (torch.float16, [61440, 62464], [-61440, -61440], 1),
        (torch.float16, [-40960, 40960], [40960, -32768], 1),
        (torch.float16, [-40960, 40960], [0, -math.inf], 0),
        (torch.bfloat16, [0, 2**20], [0, -(2**21)], 0),
        (torch.float32, [0, 2**20], [0, -math.inf], 0),
        (torch.float32, [0, 1024], [-1e9, -1e9], 1),
    ],
)
def test_large_products_beside_large_biases(lowered, dtype, products, bias, winner):
    q, v = torch.eye(1, 8, dtype=dtype)[None], torch.randn(1, 2, 8, dtype=dtype)
    k, bias = torch.tensor(products, dtype=dtype)[:, None] * q, torch.tensor([bias], dtype=dtype)
    out = lowered(lambda *args: compiled_attn.flash(*args, scale=1.0), q, k, v, bias)
    torch.testing.assert_close(out[0, 0], v[0, winner])


@pytest.mark.parametrize("how", ["added", "filled", "both"])
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [(torch.float32, -1e9), *((x, torch.finfo(x).min) for x in (torch.float32, torch.bfloat16, torch.float16))],
)
def test_a_row_that_is_all_fill_averages_its_values(lowered, dtype, fill, how):
    def attend(q, k, v, mask):
        is_filled = torch.arange(24) < {"added": 0, "both": 12, "filled": 24}[how]
        scores = q @ k.mT / 8 + mask * ~is_filled
        return (scores if how == "added" else scores.masked_fill((mask < 0) & is_filled, fill)).softmax(-1) @ v

    (q, k, v), mask = torch.randn(3, 1, 2, 24, 64, dtype=dtype), torch.zeros(24, 24, dtype=dtype)
    mask[:3], mask[:, 5] = fill, fill
    args = 3 * q, k, v, mask
    out = lowered(attend, *args)
    torch.testing.assert_close(out[..., :3, :], v.mean(-2, keepdim=True).expand(-1, -1, 3, -1))
    results = out, attend(*args), attend(*map(widened, args))
    assert_as_accurate(*({"out": x[..., 3:, :]} for x in results), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_nan_in_the_bias_spoils_its_row(lowered, dtype):
    (q, k, v), bias = torch.randn(3, 1, 2, 4, 8, dtype=dtype), torch.zeros(4, 4, dtype=dtype)
    bias[1, 2], bias[2], bias[3, 0] = math.nan, -math.inf, math.inf
    out = lowered(compiled_attn.flash, q, k, v, bias)
    assert out[..., 1::2, :].isnan().all() and out[..., 0, :].isfinite().all() and not out[..., 2, :].any()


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
    if hasattr(network := ours.tensorrt.INetworkDefinition, "add_attention_v2"):
        monkeypatch.setattr(network, "add_attention", lambda *_: pytest.fail("add_attention is deprecated"))
    return ours


@needs_tensorrt
@pytest.mark.skipif(torch.cuda.is_available(), reason="the next test builds and runs them")
@pytest.mark.parametrize("name", CASES)
def test_one_engine_is_built(tensorrt_without_a_gpu, name):
    ours = tensorrt_without_a_gpu
    compile_program = ours.compile if "written out" in name else ours.torch_tensorrt.dynamo.compile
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
