"""Packages a small llama with AOTInductor, for any batch size and length. `runner.cpp` then runs it without Python."""

import argparse
from pathlib import Path

import torch
import transformers

import compiled_attn

VOCABULARY = 32000
# Also for architectures that share llama's settings, such as gemma2 and mistral.
SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 4}


class Encoder(torch.nn.Module):
    """Takes and returns plain tensors, as C++ will."""

    def __init__(self, architecture: str, layers: int) -> None:
        super().__init__()
        settings = {"num_hidden_layers": layers, "head_dim": 64, "vocab_size": VOCABULARY, "use_cache": False}
        config = transformers.AutoConfig.for_model(architecture, **SIZES, **settings)
        self.model = transformers.AutoModel.from_config(config, attn_implementation="eager")

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=tokens, attention_mask=mask).last_hidden_state


def padded_batch(batch: int, length: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The same as in runner.cpp: each row is shorter than the one before, and padded on the right."""
    rows, positions = torch.arange(batch, device=device)[:, None], torch.arange(length, device=device)
    return (positions * 7919 + rows) % VOCABULARY, (positions < length - rows * (length // (2 * batch))).long()


def export(model: Encoder, device: str) -> torch.export.ExportedProgram:
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    return torch.export.export(model, padded_batch(4, 2048, device), dynamic_shapes=(sizes, sizes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path, help="the .pt2 file to write")
    parser.add_argument("--architecture", default="llama")
    parser.add_argument("--layers", type=int, default=4)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Encoder(options.architecture, options.layers).to(device, torch.bfloat16).eval()
    print(compiled_attn.aoti_compile_and_package(export(model, device), package_path=str(options.package)))
