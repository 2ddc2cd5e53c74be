"""Random calls of the ops. A family settles what is compiled in, and its cases draw sizes, strides and values."""

import functools
import random
from typing import Any, NamedTuple

import torch

import compiled_attn
from tests.ops.ragged import eager_decode, eager_step, eager_varlen, ints, paged, stale, starts
from tests.support import NEG_INF, eager_attention

OPTIONS = (
    "attn_mask", "bias", "alibi_slopes", "sinks", "softcap", "is_causal", "window_left", "window_right", "chunk_size",
)  # fmt: skip


class Call(NamedTuple):
    ours: Any
    oracle: Any
    args: list
    options: dict
    scores: tuple  # their shape, or a bound on it

    def __str__(self):
        def brief(x):
            return f"{tuple(x.shape)} by {x.stride()} in {x.dtype}" if torch.is_tensor(x) and x.numel() > 8 else x

        return f"{[*map(brief, self.args)]}, { {name: brief(x) for name, x in self.options.items()} }"


class Family:
    def __init__(self, seed, backend, longest):
        self.random, self.backend, self.longest = random.Random(seed), backend, longest
        torch.manual_seed(seed)
        choose = self.random.choice
        self.draw = choose([self._dense, self._dense, self._packed, self._cached])
        self.is_trained = self.draw != self._cached
        dims = range(8, 257, 8) if backend.is_cuda_kernel else range(1, 257 if backend.device == "cuda" else 41)
        self.dim = choose([32, 64, choose(dims), choose(dims)])
        self.value_dim = choose([self.dim, self.dim, choose(dims)])
        if (
            self.is_trained
            and backend.device == "cuda"
            and backend.dtype.itemsize == 2
            and seed % 4 == 3
            and backend.kernel != "ampere"
        ):
            self.dim, self.value_dim = self.random.sample([choose(range(264, 513, 8)), choose([512, self.dim])], 2)
        self.present = [name for name in OPTIONS if self.random.random() < 0.35]
        self.fill = choose([None, NEG_INF, -8.0])
        self.bias_dtype = choose([backend.dtype, torch.float32])
        self.varies = {name: [self.random.random() < 0.7 for _ in range(5)] for name in ("attn_mask", "bias")}
        self.rank = choose([3, 4, 4, 5])
        # Any other makes a CUDA kernel refuse the call.
        self.layouts = [
            "plain",
            "heads inner",
            "padded",
            *([] if backend.is_cuda_kernel else [choose(["offset", "columns apart"])]),
        ]

    def _length(self):
        near_a_tile = 16 * self.random.randint(1, self.longest // 16) + self.random.randint(-1, 1)
        return self.random.choice([self.random.randint(1, 9), near_a_tile, self.random.randint(1, self.longest)])

    def _heads(self):
        key_heads = self.random.randint(1, 2)
        return key_heads * self.random.choice([1, 2, 3] if self.backend.device == "cuda" else [1, 2]), key_heads

    def _laid_out(self, tensor, layouts):
        """The same values, with NaN in any gaps."""
        match self.random.choice(layouts):
            case "heads inner" if tensor.ndim > 2:
                return tensor.transpose(-2, -3).contiguous().transpose(-2, -3)
            case "columns apart":
                return tensor.mT.contiguous().mT
            case "padded" | "offset" as layout:
                before, width = int(layout == "offset"), tensor.shape[-1]
                wider = tensor.new_full((*tensor.shape[:-1], width + 8), torch.nan)
                return wider[..., before : before + width].copy_(tensor)
        return tensor

    def _input(self, *shape):
        return self._laid_out(self.backend.randn(*shape, grad=False), self.layouts).requires_grad_(self.is_trained)

    def _operand(self, name, scores):
        shape = [size if varies else 1 for size, varies in zip(scores, self.varies[name], strict=False)]
        if name == "bias":
            tensor = self.backend.put(torch.randn(shape), dtype=self.bias_dtype)
        else:  # scattered, and with a stretch of whole tiles
            keep = (torch.rand(shape) < self.random.choice([0.3, 0.9, 1])) & (torch.arange(shape[-1]) < self._length())
            tensor = self.backend.put(keep if self.fill is None else torch.where(keep, 0, self.fill))
        tensor = self._laid_out(tensor, ["plain", "plain", "offset", "columns apart"])
        return tensor.requires_grad_(self.is_trained and name == "bias")

    def _options(self, scores):
        def learned(values):
            return self.backend.put(values, self.is_trained, torch.float32)

        draws = {
            "attn_mask": lambda: self._operand("attn_mask", scores),
            "bias": lambda: self._operand("bias", scores),
            "alibi_slopes": lambda: learned(torch.rand(scores[-3]) / 16),
            "sinks": lambda: learned(torch.randn(scores[-3])),
            "softcap": lambda: self.random.uniform(1, 30),
            "is_causal": lambda: True,
            "window_left": lambda: self._length() - 1,
            "window_right": lambda: self._length() - 1,
            "chunk_size": self._length,
        }
        scale = self.random.choice([None, self.random.uniform(-1, 1.5) * self.dim**-0.5])
        return {name: draws[name]() for name in self.present} | {"scale": scale}

    def _qkv(self, query_rows, key_rows):
        widths = self.dim, self.dim, self.value_dim
        return [self._input(*rows, width) for rows, width in zip((query_rows, key_rows, key_rows), widths, strict=True)]

    def _align(self):
        return {"align": self.random.choice(["top_left", "bottom_right"])}

    def _dense(self):
        batch = [self.random.randint(1, 2) for _ in range(self.rank - 3)]
        key_batch = [self.random.choice([size, size, 1]) for size in batch]
        (heads, key_heads), queries, keys = self._heads(), self._length(), self._length()
        inputs = self._qkv((*batch, heads, queries), (*key_batch, key_heads, keys))
        scores = *batch, heads, queries, keys
        return Call(
            compiled_attn.flash_with_lse, eager_attention, inputs, self._options(scores) | self._align(), scores
        )

    def _packed(self):
        count, (heads, key_heads) = self.random.randint(1, 4), self._heads()
        lengths = [[self._length() * (n == 0 or self.random.random() < 0.8) for n in range(count)] for _ in "qk"]
        queries, keys = (sum(each) + self.random.choice([0, 5]) for each in lengths)
        inputs = [*self._qkv((queries, heads), (keys, key_heads)), *(starts(x, self.backend.device) for x in lengths)]
        scores, attend = (
            (count, heads, *map(max, lengths)),
            functools.partial(compiled_attn.flash_varlen, return_lse=True),
        )
        return Call(attend, eager_varlen, inputs, self._options(scores) | self._align(), scores)

    def _cached(self):
        count, (heads, key_heads) = self.random.randint(1, 3), self._heads()
        page_size, splits = self.random.choice([None, 1, 5, 16, 64]), self.random.choice([0, 0, 1, 3])
        lengths = [self._length() for _ in range(count)]
        room = -(-max(lengths) // (page_size or 1)) * (page_size or 1)
        queries = self.random.choice([1, 1, 3, self._length()])

        def attend(query, *caches, **options):
            caches, table = [stale(cache, lengths) for cache in caches], None
            if page_size:
                *caches, table = paged(caches, page_size)
            options |= {"page_table": table, "num_splits": splits, "return_lse": True}
            return compiled_attn.flash_kvcache(query, *caches, ints(self.backend, lengths), **options)

        inputs = self._qkv((count, heads, queries), (count, key_heads, room))
        scores = count, heads, queries, max(lengths)
        return Call(attend, functools.partial(eager_decode, lengths=lengths), inputs, self._options(scores), scores)


class ServingFamily(Family):
    """Packed queries of any mix of lengths on a cache, which for odd seeds is a latent one."""

    def __init__(self, seed, backend, longest):
        super().__init__(seed, backend, longest)
        self.draw, self.is_trained, self.is_latent = self._step, False, seed % 2
        self.dim, self.value_dim = (
            (64, self.random.choice([256, 512])) if self.is_latent else (min(self.dim, 256), min(self.value_dim, 256))
        )
        self.heads = (self.random.choice([5, 16, 80]), 1) if self.is_latent else self._heads()
        self.page_size = self.random.choice([None, 1, 5, 16, 64])

    def _step(self):
        (heads, key_heads), count, page_size = self.heads, self.random.randint(1, 5), self.page_size
        queries = [self.random.choice([0 if n else 1, 1, 1, 4, self._length()]) for n in range(count)]
        keys = [self._length() * self.random.choice([1, 1, 4]) for _ in range(count)]
        room, splits = -(-max(keys) // (page_size or 1)) * (page_size or 1), self.random.choice([0, 0, 3])

        def attend(query, *caches, **options):
            *caches, table = *(stale(cache, keys) for cache in caches), None
            if page_size:
                *caches, table = paged(caches, page_size)
            tables = {"page_table": table, "cu_seqlens_q": starts(queries, self.backend.device)}
            return compiled_attn.flash_kvcache(
                query, *caches, ints(self.backend, keys), num_splits=splits, return_lse=True, **tables, **options
            )

        inputs, scores = (
            self._qkv((sum(queries), heads), (count, key_heads, room)),
            (count, heads, max(queries), max(keys)),
        )
        options = self._options(scores) | (
            {"qv": self._input(sum(queries), heads, self.value_dim)} if self.is_latent else {}
        )
        return Call(attend, functools.partial(eager_step, queries=queries, keys=keys), inputs, options, scores)
