"""A ring whose ranks are threads on one device, and hand each other tensors through queues."""

import collections
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import NamedTuple

import torch

from compiled_attn.distributed import ring
from compiled_attn.distributed.chunks import in_order, own_rows
from compiled_attn.distributed.documents import read_documents
from compiled_attn.ops.core.gradients import as_bits
from compiled_attn.ops.public import composite

_TURN = threading.Lock()  # Triton's interpreter runs on one thread at a time


class Neighbour(NamedTuple):
    rank: int
    ranks: int
    balanced: bool
    inboxes: dict  # by rank, and by the number of the exchange
    sent_rows: list
    gradient: torch.Tensor | None = None

    def pass_on(self, tensors, rows, distance=1):
        self.sent_rows.append(tensors[0].shape[-2])
        number = len(self.sent_rows)
        self.inboxes[(self.rank + distance) % self.ranks, number].put(tensors)
        return lambda: self._receive(number, rows)

    def _receive(self, number, rows):
        inbox = self.inboxes[self.rank, number]
        _TURN.release()
        try:
            tensors = inbox.get(timeout=120)
            assert all(x.shape[-2] == rows for x in tensors)
            return tensors
        finally:
            _TURN.acquire()


class SimulatedRing:
    def __init__(self, ranks, query, key, value, balanced=True, cu_seqlens=None, **options):
        inboxes, self.starts = collections.defaultdict(queue.Queue), [None] * ranks
        self.places, self.balanced = [Neighbour(rank, ranks, balanced, inboxes, []) for rank in range(ranks)], balanced
        shards = zip(*map(self.shard, (query, key, value)), strict=True)
        requests = [composite.read(*tensors, **options) for tensors in shards]
        if cu_seqlens is not None:
            documents = read_documents(cu_seqlens, requests[0], ranks)
            requests, self.starts = list(map(documents.in_request, requests)), [documents.starts] * ranks
        self.inputs = [ring.inputs_for(ranks, request) for request in requests]
        self.grad_slots = as_bits([x is not None and x.requires_grad for x in self.inputs[0].tensors])

    def shard(self, whole):
        """Each has its heads and rows in the same order in memory as `whole`."""
        shards = [own_rows(whole.detach(), -2, *place[:3]) for place in self.places]
        return [torch.empty_like(whole[..., : x.shape[-2], :]).copy_(x) for x in shards]

    def gather(self, shards):
        return in_order(torch.stack(list(shards)), -2, self.balanced)

    def forward(self):
        self.results = self._on_every_rank(ring.forward, self.inputs, self.starts)
        return [out for out, *_ in self.results]

    def backward(self, grad_outs):
        """By input, and then by rank."""
        slots = [self.grad_slots] * len(self.places)
        grads = self._on_every_rank(ring.backward, self.inputs, self.starts, self.results, grad_outs, slots)
        return list(zip(*grads, strict=True))

    def _on_every_rank(self, function, *arguments):
        stream = torch.cuda.current_stream() if self.inputs[0].query.is_cuda else None

        def run(*args):
            with _TURN, torch.no_grad(), torch.cuda.stream(stream):
                return function(*args)

        with ThreadPoolExecutor(len(self.places)) as pool:
            calls = zip(self.places, *arguments, strict=True)
            futures = [pool.submit(copy_context().run, run, *args) for args in calls]
        return [future.result() for future in futures]
