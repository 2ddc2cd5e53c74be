"""Runs every kind of parallelism on gloo, and prints a line of JSON for each case: null, or what went wrong.

python parallel_cases.py PROCESSES [CASE ...]
"""

import copy
import datetime
import functools
import json
import sys
import tempfile
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from compiled_attn import batch_invariant, flash, flash_varlen, flash_with_lse
from compiled_attn.distributed import all_to_all_attention, gather_sequence, ring_attention, shard_sequence
from compiled_attn.ops.public import sharded
from compiled_attn.problem.call import Call
from compiled_attn.variant.expression import HEAD, KEY, SCORE
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.variant import Variant
from tests.lowering.graphs import Fused
from tests.support import eager_attention, outputs_and_gradients

CASES = {}
HEADS, DIM, LENGTH = 4, 8, 16


def case(*variations):
    def register(function):
        for variation in variations or [None]:
            name = function.__name__ + (f"-{getattr(variation, '__name__', variation)}" if variations else "")
            CASES[name] = functools.partial(function, *[variation][: len(variations)])

    return register


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def explicit(q, k, v):
    return flash(q, k, v, is_causal=True)


def written_out(q, k, v):
    i = torch.arange(q.shape[-2])
    return (q @ k.mT * DIM**-0.5).masked_fill(i > i[:, None], -torch.inf).softmax(-1) @ v


class Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.q, self.k, self.v, self.o = (nn.Linear(HEADS * DIM, HEADS * DIM, dtype=torch.float64) for _ in range(4))

    def forward(self, x):
        q, k, v = (each(x).view(*x.shape[:2], -1, DIM).transpose(1, 2) for each in (self.q, self.k, self.v))
        return self.o(self.attend(q, k, v).transpose(1, 2).flatten(2))


def assert_trains_alike(attend, parallelise, shard=lambda x: x):
    """`shard` gives a rank's share of the tokens. Whatever is not `explicit` goes through the pass."""
    layer, x = Layer(attend), randn(4, LENGTH, HEADS * DIM).detach()
    alone = copy.deepcopy(layer)
    alone.attend = written_out
    expected = alone(x)
    expected.square().mean().backward()
    if is_compiled := attend is written_out:
        layer.forward = fused = Fused(layer.forward)
    model = parallelise(layer)
    out = model(shard(x))
    out.square().mean().backward()
    assert_close(out, shard(expected))
    assert_close([whole(x.grad) for x in layer.parameters()], [x.grad for x in alone.parameters()])
    assert not is_compiled or [report.fused for report in fused.reports] == [True], fused.reports


def own_batch(mesh):
    return lambda x: x.chunk(mesh.size())[mesh.get_local_rank()]


@case(explicit, written_out)
def ddp(attend, mesh):
    assert_trains_alike(attend, nn.parallel.DistributedDataParallel, own_batch(mesh))


@case(explicit, written_out)
def fsdp(attend, mesh):
    assert_trains_alike(attend, lambda layer: fully_shard(layer, mesh=mesh), own_batch(mesh))


def over_heads(mesh, use_local_output):
    plan = {name: ColwiseParallel(use_local_output=use_local_output) for name in "qkv"} | {"o": RowwiseParallel()}
    return lambda layer: parallelize_module(layer, mesh, plan)


@case(explicit, written_out)
def tensor_parallel(attend, mesh):
    assert_trains_alike(attend, over_heads(mesh, True))


@case()
def tensor_parallel_on_dtensors(mesh):
    assert_trains_alike(explicit, over_heads(mesh, False))


@case("batch", "heads", "queries")
def the_pass_on_dtensors(name, mesh):
    """Where the queries are shared out, the fused result would be placed otherwise, and so the site is left alone."""

    def attend(q, k, bias, keep):
        return (q @ k.mT / 3 + bias).masked_fill(~keep, -torch.inf).softmax(-1) @ k

    def sharded(q, *others):
        dim = ("batch", "heads", "queries").index(name)
        q, k, *rest = (DTensor.from_local(x, mesh, [Replicate()]) for x in (q, *others))
        k = k if name == "queries" else k.redistribute(mesh, [Shard(dim)])
        return fused(q.redistribute(mesh, [Shard(dim)]), k, *rest).full_tensor()

    fused, shape = Fused(attend), (4 if name == "batch" else 1, 4, LENGTH, DIM)
    args = randn(*shape), randn(*shape), randn(4, 1, LENGTH), torch.ones(LENGTH, LENGTH).tril().bool()
    assert_close(*(outputs_and_gradients(f, args, {}) for f in (sharded, attend)))
    assert [report.fused for report in fused.reports] == [name != "queries"], fused.reports


@case()
def fsdp_with_a_ring(mesh):
    attend = functools.partial(ring_attention, mesh=mesh, is_causal=True)
    assert_trains_alike(attend, lambda layer: fully_shard(layer, mesh=mesh), lambda x: shard_sequence(x, mesh, 1))


def operands(batch=4, heads=4, key_heads=4):
    inputs = [randn(batch, count, LENGTH, DIM) for count in (heads, key_heads, key_heads)]
    options = {"bias": randn(heads, LENGTH, LENGTH), "alibi_slopes": randn(batch, heads), "sinks": randn(heads)}
    return inputs, options | {"attn_mask": torch.rand(batch, 1, 1, LENGTH) > 0.3, "is_causal": True, "chunk_size": 11}


def assert_shards_alike(mesh, placements, function=flash_with_lse, **sizes):
    def sharded(*inputs, **options):
        inputs = [DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, placements) for x in inputs]
        return tuple(map(whole, function(*inputs, **options)))

    inputs, options = operands(**sizes)
    assert_close(*(outputs_and_gradients(f, inputs, options) for f in (sharded, eager_attention)))


@case("batch", "heads", "sequence", "uneven batch", "one key head", "three key heads", "three heads")
def dtensor(name, mesh):
    sizes = {
        "uneven batch": {"batch": 3},
        "one key head": {"key_heads": 1},
        "three key heads": {"heads": 12, "key_heads": 3},
        "three heads": {"heads": 3, "key_heads": 3},
    }
    assert_shards_alike(mesh, [Shard(0 if "batch" in name else 2 if name == "sequence" else 1)], **sizes.get(name, {}))


@functools.cache
def on_two_dims(ranks):
    """Made once. With two equal meshes, torch 2.14 may fail to compile any function that returns two DTensors."""
    return init_device_mesh("cpu", (ranks // 2, 2))


@case("eager", "compiled")
def dtensor_on_two_dims(how, mesh):
    function = (
        torch.compile(flash_with_lse, backend="aot_eager", fullgraph=True) if how == "compiled" else flash_with_lse
    )
    assert_shards_alike(on_two_dims(mesh.size()), [Shard(0), Shard(1)], function, key_heads=2)


@case()
def dtensor_needs_no_communication(mesh):
    q = distribute_tensor(randn(2, 4, LENGTH, DIM), mesh, [Shard(1)])
    bias, slopes, sinks = (distribute_tensor(randn(4, *rest), mesh, [Shard(0)]) for rest in ((1, LENGTH), (), ()))
    with CommDebugMode() as communication:
        out = flash(q, q, q, bias=bias, alibi_slopes=slopes, sinks=sinks)
        grads = torch.autograd.grad(out, (q, bias, slopes, sinks), out)
    assert communication.get_total_counts() == 0
    assert [x.placements for x in (out, *grads)] == [(Shard(1),)] * 2 + [(Shard(0),)] * 3
    with torch.inference_mode():
        assert torch.equal(flash(q, q, q, bias=bias, alibi_slopes=slopes, sinks=sinks).to_local(), out.to_local())


@case()
def a_variant_counts_heads_from_the_first_rank(mesh):
    q, variant = randn(2, 4, LENGTH, DIM).detach(), Variant.of(SCORE + (HEAD * KEY).to(Kind.FLOAT)).text
    inputs = Call(*[distribute_tensor(q, mesh, [Shard(1)])] * 3, None, None, None, [], [], [], 1.0, 0.0, False, variant)
    bias = torch.arange(4)[:, None, None] * torch.arange(LENGTH)
    assert_close(whole(sharded.attend(inputs)[0]), eager_attention(q, q, q, bias=bias, scale=1)[0])


def dropped_weights(attend, shard):
    zeros, value = torch.zeros(4, 4, LENGTH, LENGTH), torch.eye(LENGTH).expand(4, 4, -1, -1)
    return attend(*map(shard, (zeros, zeros, value)), dropout_p=0.5)


@case()
def dropout_differs_between_shards_only(mesh):
    for placement in (Shard(0), Shard(1)):
        masks = whole(dropped_weights(flash, lambda x, p=placement: distribute_tensor(x, mesh, [p])))
        assert len(masks.flatten(0, 1).unique(dim=0)) == 16
    torch.manual_seed(dist.get_rank())
    copies = dropped_weights(flash, lambda x: distribute_tensor(x, mesh)).to_local()[None]
    assert len(gather_sequence(copies, mesh, 0, balanced=False).unique(dim=0)) == 1


def assert_context_parallel(attend, mesh, balanced=True):
    inputs, options = operands(batch=2, key_heads=2)
    learned, grad = [x for x in options.values() if torch.is_tensor(x) and x.requires_grad], randn(*inputs[0].shape)
    expected = eager_attention(*inputs, **options)[0]
    shard = functools.partial(shard_sequence, mesh=mesh, dim=2, balanced=balanced)
    out = attend(*map(shard, inputs), mesh, balanced=balanced, **options)
    grads = torch.autograd.grad(out, inputs + learned, shard(grad))
    for each in grads:
        dist.all_reduce(each)
    assert_close(gather_sequence(out, mesh, 2, balanced=balanced), expected)
    assert_close(grads, torch.autograd.grad(expected, inputs + learned, grad))


@case(ring_attention, all_to_all_attention)
def context(attend, mesh):
    for balanced in (True, False):
        assert_context_parallel(attend, mesh, balanced)
    masks = dropped_weights(functools.partial(attend, mesh=mesh), lambda x: shard_sequence(x, mesh, 2))
    assert (
        len(gather_sequence(masks, mesh, 2).view(-1, LENGTH // mesh.size() * LENGTH).unique(dim=0)) == 16 * mesh.size()
    )


@case(ring_attention, all_to_all_attention)
def compiled_context(attend, mesh):
    torch.compiler.reset()
    assert_context_parallel(torch.compile(attend, backend="aot_eager", fullgraph=True), mesh)


@case(ring_attention, all_to_all_attention)
def selective_checkpointing(attend, mesh):
    """It keeps the forward op's results, which must then stay as they are."""
    kept = functools.partial(create_selective_checkpoint_contexts, [torch.ops.compiled_attn.attention_forward.default])
    inputs = [shard_sequence(randn(1, HEADS, LENGTH, DIM), mesh, 2) for _ in range(3)]

    def layer(*inputs):
        return attend(*inputs, mesh, is_causal=True).sin()

    outs = checkpoint(layer, *inputs, use_reentrant=False, context_fn=kept), layer(*inputs)
    assert_close(*(torch.autograd.grad(out.sum(), inputs) for out in outs))


@case()
def a_ring_without_a_dim_for_heads(mesh):
    x = randn(LENGTH, DIM)
    assert_close(ring_attention(*[shard_sequence(x, mesh, 0)] * 3, mesh), shard_sequence(flash(x, x, x), mesh, 0))


@case()
def a_ring_refuses_a_gradient_penalty(mesh):
    """The output's gradient needs none itself, and the loss also reaches `x` by another way."""
    x = randn(1, 2, 4, DIM)
    (plain,) = torch.autograd.grad(ring_attention(x, x, x, mesh).sum(), x)
    (grad,) = torch.autograd.grad(ring_attention(x, x, x, mesh).sum(), x, create_graph=True)
    assert_close(grad, plain)
    with pytest.raises(NotImplementedError, match="no double backward"):
        torch.autograd.grad(grad.square().sum() + x.sum(), x)


def assert_packed_like_flash_varlen(attend, mesh, balanced, has_batch=False, **options):
    """Documents cross ranks, one is empty, and the padding holds NaN."""
    starts, whole_inputs = torch.tensor([0, 3, 3, 21, 27], dtype=torch.int32), [randn(32, h, DIM) for h in (4, 2, 2)]
    grad, sinks = torch.randn(32, 4, DIM, dtype=torch.float64), randn(4).detach()
    for tensor in (*whole_inputs, grad):
        tensor.detach()[27:] = torch.nan
    expected = flash_varlen(*whole_inputs, starts, starts, sinks=sinks, **options)

    def share(tensor):
        own = shard_sequence(tensor.detach().transpose(0, 1), mesh, 1, balanced=balanced)
        return own[None] if has_batch else own

    inputs = [share(x).requires_grad_() for x in whole_inputs]
    out = attend(*inputs, mesh, balanced=balanced, cu_seqlens=starts, sinks=sinks, **options)
    want = expected, *torch.autograd.grad(expected, whole_inputs, grad)
    assert_close((out, *torch.autograd.grad(out, inputs, share(grad))), tuple(map(share, want)))


@case(ring_attention, all_to_all_attention)
def packed_documents(attend, mesh):
    for balanced in (True, False):
        assert_packed_like_flash_varlen(attend, mesh, balanced)
        assert_packed_like_flash_varlen(attend, mesh, balanced, is_causal=True, window_left=2)
        assert_packed_like_flash_varlen(attend, mesh, balanced, is_causal=True, chunk_size=5)
        with mock.patch("compiled_attn.distributed.documents._gains_from_packing", lambda *_: True):  # as on a GPU
            assert_packed_like_flash_varlen(attend, mesh, balanced, has_batch=True, is_causal=True, chunk_size=5)
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager_decomp_partition", fullgraph=True)  # as Inductor partitions
    for balanced in (True, False):  # some ranks then send nothing, or only zeros
        assert_packed_like_flash_varlen(compiled, mesh, balanced, is_causal=True, window_left=2)


@case()
def batch_invariance_is_kept_or_refused(mesh):
    whole = torch.randn(1, HEADS, LENGTH, DIM)
    inputs = [shard_sequence(whole, mesh, 2)] * 3
    with batch_invariant():
        assert torch.equal(all_to_all_attention(*inputs, mesh), shard_sequence(flash(whole, whole, whole), mesh, 2))
        with pytest.raises(ValueError, match="a ring splits each row's keys"):
            ring_attention(*inputs, mesh)
        with pytest.raises(ValueError, match="cu_seqlens must be None under batch_invariant"):
            all_to_all_attention(*inputs, mesh, cu_seqlens=torch.tensor([0, 3, LENGTH]))


@case()
def bad_input_raises_on_every_rank(mesh):
    x = torch.ones(1, 3, 6, DIM)
    for call, message in (
        (lambda: all_to_all_attention(x, x, x, mesh), "must divide query's heads, got 3"),
        (lambda: ring_attention(x[:, :, :5], x, x, mesh), "an even number of rows, got 5"),
        (lambda: ring_attention(x, x[:, :, :5], x[:, :, :5], mesh), "an even number of rows, got 5"),
        (lambda: ring_attention(x, x, x, mesh, bias=torch.ones(6, 6)), "bias must broadcast to"),
        (lambda: ring_attention(x, x, x, mesh, cu_seqlens=torch.tensor([0, 4, 3])), "never fall, got 3 at 2"),
        (lambda: ring_attention(x, x, x, mesh, cu_seqlens=torch.tensor([0, 99])), "never fall, got 99 at 1"),
        (lambda: ring_attention(x[:, :, :4], x, x, mesh, cu_seqlens=torch.tensor([0, 4])), "must be as long"),
        (lambda: ring_attention(x, x, x[:, :, :4], mesh, cu_seqlens=torch.tensor([0, 4])), "must have key's length"),
        (lambda: ring_attention(*[x[None, None]] * 3, mesh), "takes at most 5 dims"),
        (lambda: shard_sequence(x, mesh, 2), "must be a multiple of"),
        (lambda: ring_attention(x, x, x, init_device_mesh("cpu", (1, mesh.size()))), "mesh must have one dimension"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match=r"mesh must be a DeviceMesh.*got ProcessGroup"):
        ring_attention(x, x, x, mesh.get_group())
    with pytest.raises(NotImplementedError, match="ring_attention does not work under the transforms"):
        torch.vmap(lambda x: ring_attention(x, x, x, mesh))(x)


def run(rank, processes, store, names):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=processes, timeout=timeout)
    mesh = init_device_mesh("cpu", (processes,))
    for name in names:
        torch.manual_seed(0)
        try:
            CASES[name](mesh)
            error = None
        except Exception:
            error = traceback.format_exc()
        errors = [None] * processes
        dist.all_gather_object(errors, error)
        if rank == 0:
            print(json.dumps({name: next(filter(None, errors), None)}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch._inductor.compile_fx  # once, for all the forks

    count, *chosen = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        args = int(count), f"{folder}/store", chosen or list(CASES)
        torch.multiprocessing.start_processes(run, args, int(count), start_method="fork")
