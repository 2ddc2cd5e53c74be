"""A forward in milliseconds: our package and torch's own, both run by examples/deploy/runner.cpp, and torch.compile."""

from __future__ import annotations

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import report
import torch

import compiled_attn
from compiled_attn.diagnostics import timing

EXAMPLE = Path(__file__).parent.parent / "examples" / "deploy"
sys.path.append(str(EXAMPLE))
import export_llama  # noqa: E402

ARCHITECTURES, LAYERS = ("llama", "gemma2"), 4
BATCH, LENGTHS = 4, (1024, 2049, 4096)
OUR_KERNELS = ("hopper_attention_forward", "triton_attention_forward")
PACKAGERS = {"our package": compiled_attn, "torch's package": torch._inductor}


def build_model(architecture: str) -> export_llama.Encoder:
    torch.manual_seed(0)
    return export_llama.Encoder(architecture, LAYERS).to("cuda", torch.bfloat16).eval().requires_grad_(False)


def build_package(architecture: str, packager: str, folder: Path) -> str:
    program = export_llama.export(build_model(architecture), "cuda")
    path = folder / f"{architecture}{list(PACKAGERS).index(packager)}.pt2"
    return PACKAGERS[packager].aoti_compile_and_package(program, package_path=str(path))


def build_runner(folder: Path) -> Path:
    torch_root = f"-DTORCH_ROOT={Path(torch.__file__).parent}"
    for arguments in (["-S", EXAMPLE, "-B", folder, torch_root], ["--build", folder]):
        subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
    return folder / "runner"


def compiled_model(architecture: str) -> Any:
    model = torch.compile(build_model(architecture), dynamic=True)
    model(*export_llama.padded_batch(BATCH, 2048, "cuda"))
    return model


def warm_compile_caches(architecture: str) -> None:
    compiled_model(architecture)


def run_in_cpp(runner: Path, package: str, length: int) -> tuple[float, torch.Tensor]:
    output = runner.with_name("output")
    printed = subprocess.check_output([runner, package, str(BATCH), str(length), output], text=True)
    result = torch.from_file(str(output), size=output.stat().st_size // 4).cuda()
    return float(re.findall(r"in (\S+) ms", printed)[0]), result


def attention_kernels(package: str) -> str:
    model, inputs = torch._inductor.aoti_load_package(package), export_llama.padded_batch(BATCH, LENGTHS[0], "cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        model(*inputs).sum().item()
    return ", ".join(f"{event.count} {event.key}" for event in profile.key_averages() if event.key in OUR_KERNELS)


def measure(architecture: str, packages: dict[str, str], runner: Path) -> list[dict[str, Any]]:
    """Errors are relative, against the same weights in float32."""
    eager, exact, compiled = build_model(architecture), build_model(architecture).float(), compiled_model(architecture)
    rows, kernels = [], attention_kernels(packages["our package"])
    assert kernels, "the package was not fused"
    for length in LENGTHS:
        inputs = export_llama.padded_batch(BATCH, length, "cuda")
        truth, outputs = exact(*inputs).flatten(), {"eager": eager(*inputs).flatten()}
        row: dict[str, Any] = {"model": architecture, "length": length, "our kernels": kernels}
        for name, package in packages.items():
            row[name], outputs[name] = run_in_cpp(runner, package, length)
        row |= timing.milliseconds({"torch.compile": lambda inputs=inputs: compiled(*inputs)}, rounds=3, turn_ms=150)
        errors = {f"error of {name}": ((x - truth).norm() / truth.norm()).item() for name, x in outputs.items()}
        assert errors["error of our package"] <= 2 * errors["error of eager"], errors
        rows.append(row | errors)
        print(rows[-1], flush=True)
    return rows


if __name__ == "__main__":
    options = report.parser_for("deployment", __doc__).parse_args()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with tempfile.TemporaryDirectory() as scratch:
        with ProcessPoolExecutor(7, multiprocessing.get_context("spawn")) as pool:
            jobs = {a: {p: pool.submit(build_package, a, p, Path(scratch)) for p in PACKAGERS} for a in ARCHITECTURES}
            runner = pool.submit(build_runner, Path(scratch))
            list(pool.map(warm_compile_caches, ARCHITECTURES))
        built = {name: {packager: job.result() for packager, job in each.items()} for name, each in jobs.items()}
        report.write([row for name in built for row in measure(name, built[name], runner.result())], options.out)
