"""A ring whose ranks are threads on one device, and hand each other tensors through queues."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import NamedTuple

import torch

from compiled_attn.distributed import ring
from compiled_attn.distributed.place import in_order, own_rows
from compiled_attn.ops.core.gradients import as_bits

_TURN = threading.Lock()  # Triton's interpreter runs on one thread at a time


class Neighbour(NamedTuple):
    rank: int
    ranks: int
    balanced: bool
    inboxes: list

    def pass_on(self, tensors):
        self.inboxes[(self.rank + 1) % self.ranks].put(tensors)
        return self._receive

    def _receive(self):
        _TURN.release()
        try:
            return self.inboxes[self.rank].get(timeout=120)
        finally:
            _TURN.acquire()


class SimulatedRing:
    def __init__(self, ranks, query, key, value, balanced=True, **options):
        inboxes = [queue.Queue() for _ in range(ranks)]
        self.places, self.balanced = [Neighbour(rank, ranks, balanced, inboxes) for rank in range(ranks)], balanced
        shards = zip(*map(self.shard, (query, key, value)), strict=True)
        self.inputs = [ring.inputs_for(ranks, *tensors, **options) for tensors in shards]
        self.grad_slots = as_bits([x is not None and x.requires_grad for x in self.inputs[0].tensors])

    def shard(self, whole):
        return [own_rows(whole.detach(), -2, *place[:3]) for place in self.places]

    def gather(self, shards):
        return in_order(torch.stack(list(shards)), -2, self.balanced)

    def forward(self):
        self.results = self._on_every_rank(ring.forward, self.inputs)
        return [out for out, *_ in self.results]

    def backward(self, grad_outs):
        """By input, and then by rank."""
        slots = [self.grad_slots] * len(self.places)
        return list(zip(*self._on_every_rank(ring.backward, self.inputs, self.results, grad_outs, slots), strict=True))

    def _on_every_rank(self, function, *arguments):
        def run(*args):
            with _TURN, torch.no_grad():
                return function(*args)

        with ThreadPoolExecutor(len(self.places)) as pool:
            calls = zip(self.places, *arguments, strict=True)
            futures = [pool.submit(copy_context().run, run, *args) for args in calls]
        return [future.result() for future in futures]
