"""Compiles a shim into a static library, which AOTInductor then links into the package."""

from __future__ import annotations

import subprocess
from pathlib import Path

import triton
from torch.utils.cpp_extension import include_paths

from compiled_attn.torch_internals.compiler import cpp_compiler

_FLAGS = ("-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-DUSE_CUDA")


def build_library(source: str, library: Path) -> None:
    source_file, object_file = library.with_suffix(".cpp"), library.with_suffix(".o")
    source_file.write_text(source, encoding="utf-8")
    driver_headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    includes = [f"-I{folder}" for folder in (Path(__file__).parent, driver_headers, *include_paths())]
    _run(cpp_compiler(), *_FLAGS, *includes, "-c", str(source_file), "-o", str(object_file))
    _run("ar", "rcs", str(library), str(object_file))


def _run(*command: str) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} could not build the attention kernels' launcher:\n{result.stderr}")
