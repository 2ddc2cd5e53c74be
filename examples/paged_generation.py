"""Generates text with DistilGPT2 from a paged cache. The prompts are packed, so nothing is ever padded."""

import argparse
import itertools

import torch
import transformers

import compiled_attn

PAGE_SIZE, NEW_TOKENS = 16, 20
PROMPTS = ("The capital of France is", "Once upon a time, in a small village by the sea, there lived", "Attention")


@torch.inference_mode()
def generate(model: transformers.GPT2LMHeadModel, prompts: list[list[int]]) -> list[list[int]]:
    gpt, config, device = model.transformer, model.config, model.device
    # A server would hand out pages as sequences grow. Any page may go to any sequence.
    pages_each = -(-(max(map(len, prompts)) + NEW_TOKENS) // PAGE_SIZE)
    page_table = torch.randperm(len(prompts) * pages_each, dtype=torch.int32, device=device).view(len(prompts), -1)
    page = config.n_head, PAGE_SIZE, config.n_embd // config.n_head
    caches = torch.empty(config.n_layer, 2, page_table.numel(), *page, dtype=model.dtype, device=device)

    lengths, new, texts = [0] * len(prompts), prompts, [list(prompt) for prompt in prompts]
    for _ in range(NEW_TOKENS):
        counts = [len(tokens) for tokens in new]
        positions = [start + n for start, count in zip(lengths, counts, strict=True) for n in range(count)]
        starts = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)
        cached = torch.tensor(lengths, dtype=torch.int32, device=device)
        x = gpt.wte.weight[list(itertools.chain(*new))] + gpt.wpe.weight[positions]
        for block, (key_cache, value_cache) in zip(gpt.h, caches, strict=True):
            q, k, v = block.attn.c_attn(block.ln_1(x)).unflatten(1, (3, config.n_head, -1)).unbind(1)
            out = compiled_attn.flash_kvcache(
                q, key_cache, value_cache, cached, key=k, value=v,
                page_table=page_table, cu_seqlens_q=starts, max_seqlen_q=max(counts), is_causal=True,
            )  # fmt: skip
            x = x + block.attn.c_proj(out.flatten(1))
            x = x + block.mlp(block.ln_2(x))
        new = model.lm_head(gpt.ln_f(x[starts[1:] - 1])).argmax(-1, keepdim=True).tolist()
        lengths, texts = [len(text) for text in texts], [text + token for text, token in zip(texts, new, strict=True)]
    return texts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    prompts = parser.parse_args().prompts
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").eval()
    if torch.cuda.is_available():
        model.to("cuda", torch.float16)
    for tokens in generate(model, [tokenizer.encode(prompt) for prompt in prompts]):
        print(repr(tokenizer.decode(tokens)))
