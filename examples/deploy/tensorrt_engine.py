"""Compiles the llama of export_llama.py into one TensorRT engine. Needs a GPU, and the `tensorrt` extra."""

import torch
from export_llama import Encoder, padded_batch

import compiled_attn.tensorrt

if __name__ == "__main__":
    model = Encoder("llama", layers=2).to("cuda", torch.float16).eval().requires_grad_(False)
    sizes = {0: torch.export.Dim.DYNAMIC(max=8), 1: torch.export.Dim.DYNAMIC(max=2048)}
    example = padded_batch(4, 512, "cuda")
    program = torch.export.export(model, example, dynamic_shapes=(sizes, sizes))
    engine = compiled_attn.tensorrt.compile(program, example, require_full_compilation=True)

    batch = padded_batch(3, 777, "cuda")
    print("largest difference from eager:", (engine(*batch) - model(*batch)).abs().max().item())
