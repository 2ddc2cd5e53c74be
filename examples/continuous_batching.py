"""Serves SmolLM2 by continuous batching, and compares its answers with those of transformers' `generate`.

Requests arrive and end at any step. Each step packs single tokens and chunks of prompts into one call for each layer,
and a request's pages go back to the pool when it ends.
"""

import argparse
import collections
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
import transformers

import compiled_attn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ("What is the capital of France?", "Tell a story about a lighthouse.", "Why is the sky blue?", "Say hi.")
PAGE_SIZE, TOKENS_PER_STEP = 16, 32


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then the answer so far
    longest: int
    cached: int = 0
    pages: list[int] = field(default_factory=list)


class Server:
    def __init__(self, model: transformers.LlamaForCausalLM, pages: int) -> None:
        config, llama = model.config, model.model
        page = config.num_key_value_heads, PAGE_SIZE, config.head_dim
        self.model, self.page_count, self.free_pages = model, pages, list(range(pages))
        self.caches = model.lm_head.weight.new_empty(config.num_hidden_layers, 2, pages, *page)
        angles = llama.rotary_emb(self.caches, torch.arange(pages * PAGE_SIZE, device=model.device)[None])
        self.cos, self.sin = (x[0, :, : config.head_dim // 2] for x in angles)
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []

    def submit(self, request: Request) -> None:
        if pages_for(request.longest) > self.page_count:
            raise ValueError(f"{request.longest} tokens do not fit in {self.page_count} pages")
        self.waiting.append(request)

    def step(self) -> None:
        batch = self._schedule()
        for request, token in zip(batch, self._forward(batch).argmax(-1).tolist(), strict=True):
            request.cached += batch[request]
            if request.cached < len(request.tokens):  # more of its prompt is to come
                continue
            request.tokens.append(token)
            if token == self.model.config.eos_token_id or len(request.tokens) == request.longest:
                self.running.remove(request)
                self.free_pages += request.pages

    def _schedule(self) -> dict[Request, int]:
        """How many tokens each request runs now. One is let in when the pool is sure to last to its end."""
        while self.waiting and sum(pages_for(x.longest) for x in (*self.running, self.waiting[0])) <= self.page_count:
            self.running.append(self.waiting.popleft())
        batch: dict[Request, int] = {}
        for request in self.running:
            if count := min(len(request.tokens) - request.cached, TOKENS_PER_STEP - sum(batch.values())):
                batch[request] = count
                missing = pages_for(request.cached + count) - len(request.pages)
                request.pages += [self.free_pages.pop() for _ in range(missing)]
        return batch

    @torch.inference_mode()
    def _forward(self, batch: dict[Request, int]) -> torch.Tensor:
        """The logits after each request's last token."""

        def table(numbers: list[int] | list[list[int]]) -> torch.Tensor:
            return torch.tensor(numbers, dtype=torch.int32, device=self.model.device)

        llama, widest = self.model.model, max(len(request.pages) for request in batch)
        lengths, starts = (
            table([request.cached for request in batch]),
            table([0, *itertools.accumulate(batch.values())]),
        )
        pages = table([request.pages + [-1] * (widest - len(request.pages)) for request in batch])
        x = llama.embed_tokens(
            table([token for each, count in batch.items() for token in each.tokens[each.cached :][:count]])
        )
        for layer, (key_cache, value_cache) in zip(llama.layers, self.caches, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            query, key, value = (project(normed).unflatten(1, (-1, attention.head_dim)) for project in projections)
            out = compiled_attn.flash_kvcache(
                query, key_cache, value_cache, lengths, key=key, value=value, is_causal=True,
                page_table=pages, cu_seqlens_q=starts, max_seqlen_q=max(batch.values()),
                rotary_cos=self.cos, rotary_sin=self.sin, rotary_interleaved=False,
            )  # fmt: skip
            x = x + attention.o_proj(out.flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(llama.norm(x[starts[1:] - 1]))


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE_SIZE)


def serve(server: Server, requests: list[Request], steps_apart: int = 3) -> Iterator[int]:
    """Submits a request every so many steps. Yields how many are running after each step."""
    arriving = collections.deque(requests)
    for step in itertools.count():
        if arriving and step % steps_apart == 0:
            server.submit(arriving.popleft())
        if server.running or server.waiting:
            server.step()
        elif not arriving:
            return
        yield len(server.running)


def generated_alone(model: transformers.LlamaForCausalLM, prompt: list[int], longest: int) -> list[int]:
    return model.generate(torch.tensor([prompt], device=model.device), max_length=longest, do_sample=False)[0].tolist()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    questions = parser.parse_args().questions
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    # In 16 bits, rounding can tip a near tie between two tokens, in `generate` as well as here.
    model = transformers.LlamaForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    requests = [Request(list(prompt), len(prompt) + 30) for prompt in prompts]
    running = list(serve(Server(model, pages=3 * pages_for(max(x.longest for x in requests))), requests))
    print(f"{len(running)} steps, with up to {max(running)} requests at once")
    for prompt, request in zip(prompts, requests, strict=True):
        verdict = "as generate" if request.tokens == generated_alone(model, prompt, request.longest) else "DIFFERS"
        print(f"{verdict}: {tokenizer.decode(request.tokens[len(prompt) :])!r}")
