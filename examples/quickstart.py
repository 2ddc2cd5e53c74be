"""Compiles DistilGPT2 with eager attention, with and without fusion, and compares the two."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import compiled_attn  # the import alone turns fusion on

Forward = Callable[[], torch.Tensor]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load_model(random_weights: bool) -> torch.nn.Module:
    options = {"attn_implementation": "eager", "use_cache": False}
    if random_weights:
        return transformers.GPT2Model(transformers.GPT2Config(n_layer=6, **options))
    try:
        return transformers.AutoModel.from_pretrained("distilbert/distilgpt2", **options)
    except OSError as error:
        raise SystemExit(f"{error}\n\nWithout a network, pass --random-weights.") from None


def milliseconds(forward: Forward) -> float:
    start = time.perf_counter()
    forward()[0, 0, 0].item()  # reading a value waits for the GPU
    return (time.perf_counter() - start) * 1000


def sites_and_memory(forward: Forward) -> tuple[int, float]:
    """How many fused attentions a call runs, and the most that it allocates at once, in MiB."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as recorded:
        forward()
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sites = sum(event.name() == "compiled_attn::attention_forward" for event in events)
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return sites, max(itertools.accumulate(changes)) / 2**20


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--tokens", type=int, default=1024, help="per sequence, up to 1024")
    options = parser.parse_args()
    if not 1 <= options.tokens <= 1024:
        parser.error(f"--tokens must be between 1 and 1024, got {options.tokens}")

    batch, dtype = (16, torch.float16) if DEVICE == "cuda" else (1, torch.float32)
    model = load_model(options.random_weights).to(DEVICE, dtype).eval()
    tokens = torch.randint(model.config.vocab_size, (batch, options.tokens), device=DEVICE)
    print(f"DistilGPT2, {batch} x {options.tokens} tokens, {dtype} on {DEVICE}")

    fused = torch.compile(lambda: model(tokens).last_hidden_state)
    unfused = torch.compile(lambda: model(tokens).last_hidden_state)
    print("Compiling with fusion ...", flush=True)
    fused()  # the first call compiles
    print("Compiling without it ...", flush=True)
    with compiled_attn.disable():
        unfused()

    print("Timing both ...", flush=True)
    eager = model(tokens).last_hidden_state.float()
    times = zip(*((milliseconds(fused), milliseconds(unfused)) for _ in range(15)), strict=True)
    profiles = sites_and_memory(fused), sites_and_memory(unfused)
    print(f"\n{'':8}{'sites fused':>12}{'difference from eager':>23}{'time':>12}{'peak memory':>13}")
    for name, forward, samples, (sites, memory) in zip(
        ("fused", "unfused"), (fused, unfused), times, profiles, strict=True
    ):
        difference = (forward() - eager).norm() / eager.norm()
        print(f"{name:8}{sites:12}{difference:23.1e}{statistics.median(samples):9.1f} ms{memory:9.0f} MiB")


if __name__ == "__main__":
    main()
