"""Training steps of real architectures at full width, with few layers and random weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers


class Workload(NamedTuple):
    batch: int
    length: int
    config: dict[str, Any]


_LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
WORKLOADS = {
    "llama": Workload(2, 4096, {"num_hidden_layers": 2, **_LLAMA_1B}),
    "gemma2": Workload(2, 4096, {"num_hidden_layers": 2, "sliding_window": 2048, "vocab_size": 32000}),
    "bloom": Workload(4, 2048, {"n_layer": 3, "hidden_size": 1024, "n_head": 16, "vocab_size": 32000}),
    "gpt2": Workload(16, 1024, {"n_layer": 4}),
    "bert": Workload(64, 512, {"num_hidden_layers": 4}),
    "modernbert": Workload(4, 4096, {"num_hidden_layers": 3}),
    "t5": Workload(16, 1024, {"num_layers": 4, "d_model": 768, "d_ff": 3072, "num_heads": 12}),
}


def training_step(name: str, workload: Workload, attention: str = "eager") -> Callable[[], None]:
    """Forward and backward under `torch.compile` in bfloat16, on a batch padded to between half and full length."""
    config = transformers.AutoConfig.for_model(name, use_cache=False, **workload.config)
    auto = transformers.AutoModelForTextEncoding if config.is_encoder_decoder else transformers.AutoModel
    with torch.device("cuda"):
        model = torch.compile(auto.from_config(config, attn_implementation=attention).bfloat16(), dynamic=False)
        tokens = torch.randint(5, 30000, workload[:2])
        lengths = torch.linspace(workload.length, workload.length // 2, workload.batch)
        mask = (torch.arange(workload.length) < lengths[:, None]).long()
    return lambda: model(input_ids=tokens, attention_mask=mask).last_hidden_state.float().square().mean().backward()


def activation_gib(step: Callable[[], None]) -> float:
    """The peak of a step above what is held between steps, which is weights and their gradients."""
    step()
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - held) / 2**30
