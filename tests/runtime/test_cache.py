"""Whatever happens to the kernel cache or to NVRTC, the result is right, with at most one warning."""

import errno
import multiprocessing
import os
import signal
import stat
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

from compiled_attn.kernels.cuda import compiler
from compiled_attn.kernels.plan import BACKENDS, plan
from compiled_attn.runtime import cache
from tests.kernels.compile_for_gpu import problem_for
from tests.support import run_python

KERNEL = bytes(range(256)) * 4096


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILED_ATTN_CACHE_DIR", str(tmp_path / "cache"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "compiled_attn")
        yield tmp_path / "cache"


def builds(key="key"):
    """How many it takes to get the kernel."""
    build = mock.Mock(return_value=KERNEL)
    assert cache.cached(key, build) == KERNEL
    return build.call_count


def exit_codes(function, count=1):
    processes = [multiprocessing.get_context("fork").Process(target=function) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def test_eight_processes_compile_the_same_kernel_at_once(directory):
    all_missed = multiprocessing.get_context("fork").Barrier(8, timeout=60)

    def build():
        all_missed.wait()
        return KERNEL

    def race():
        for key in "abcde":
            assert cache.cached(key, build) == KERNEL and builds(key) == 0

    assert exit_codes(race, 8) == [0] * 8
    assert len(list(directory.iterdir())) == 5


DAMAGE = {
    "empty": lambda entry: b"",
    "truncated": lambda entry: entry[:-1],
    "one wrong byte": lambda entry: entry[:999] + b"?" + entry[1000:],
    "longer": lambda entry: entry + b"\0",
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_entry_is_replaced(directory, name):
    builds()
    (path,) = directory.iterdir()
    path.write_bytes(DAMAGE[name](path.read_bytes()))
    assert [builds(), builds()] == [1, 0]


def test_an_entry_cannot_stand_in_for_another(directory):
    builds()
    (path,) = directory.iterdir()
    cache.cached("other", lambda: b"another kernel")
    (other,) = set(directory.iterdir()) - {path}
    other.replace(path)
    assert builds() == 1


def test_a_process_is_killed_in_mid_write():
    def die(path, entry):
        with path.open("wb", buffering=0) as file:
            file.write(entry[:999])
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(Path, "write_bytes", die):
        assert exit_codes(builds) == [-signal.SIGKILL]
    assert [builds(), builds()] == [1, 0]


@pytest.mark.parametrize(("method", "code"), [("mkdir", errno.EROFS), ("write_bytes", errno.ENOSPC)])
def test_a_read_only_or_full_directory_gets_one_warning(directory, method, code):
    failure = mock.patch.object(Path, method, side_effect=OSError(code, os.strerror(code)))
    with failure, pytest.warns(UserWarning, match=os.strerror(code)) as caught:
        assert [builds("a"), builds("b")] == [1, 1]
    assert len(caught) == 1 and not list(directory.glob("*"))


@pytest.mark.parametrize("variable", ["COMPILED_ATTN_CACHE_DIR", "XDG_CACHE_HOME"])
def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch, variable):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COMPILED_ATTN_CACHE_DIR")
    monkeypatch.setenv(variable, "~/kernels")
    monkeypatch.delenv("HOME", raising=False)
    with mock.patch("pwd.getpwuid", side_effect=KeyError), pytest.warns(UserWarning, match="no home directory"):
        assert builds() == 1
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert (builds(), builds()) == (1, 0)
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_the_entries_used_longest_ago_make_room(directory, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 3.5 * len(KERNEL))
    for age, key in enumerate("abc"):
        builds(key)
        os.utime(max(directory.iterdir(), key=os.path.getmtime), (age, age))
    assert [builds("a"), builds("d")] == [0, 1]
    assert [builds(key) for key in "acdb"] == [0, 0, 0, 1]


def test_making_room_spares_files_that_are_not_entries(directory, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 0)
    directory.mkdir()
    theirs = {directory / "notes.txt", directory / ("a" * 64)}
    for path in theirs:
        path.write_bytes(KERNEL)
    builds()
    assert set(directory.iterdir()) == theirs


def test_it_is_private(directory):
    umask = os.umask(0)
    try:
        builds()
    finally:
        os.umask(umask)
    (path,) = directory.iterdir()
    assert [stat.S_IMODE(x.stat().st_mode) for x in (directory, path)] == [0o700, 0o600]
    path.chmod(0o622)
    assert [builds(), builds()] == [1, 0]
    owners = os.geteuid(), 0, os.geteuid() + 1
    assert [cache._is_trusted(mock.Mock(st_uid=owner, st_mode=0o600)) for owner in owners] == [True, True, False]


def test_tritons_kernels_need_no_cache_of_tritons(directory, tmp_path):
    script = """
import torch
from tests.kernels.compile_for_gpu import problem_for
from compiled_attn.problem.layout import Layout
from compiled_attn.kernels.steps.in_place import describe_accumulation
from compiled_attn.kernels.triton_common import compiler
device = problem_for("", "sm86", torch.float16, [8]).scores.device
(launch,) = describe_accumulation(*[Layout.packed(torch.float32, (9, 8))] * 2, device).steps
print(launch.kernel.cubin(launch.args, device)[1:4], compiler.compile_triton.cache_info().misses)
"""
    (tmp_path / "file").touch()
    places = {"COMPILED_ATTN_CACHE_DIR": str(directory), "TRITON_CACHE_DIR": str(tmp_path / "file" / "unwritable")}
    assert [run_python("-c", script, **places) for _ in range(2)] == [
        f"('triton_accumulate', 128, 0) {n}\n" for n in (1, 0)
    ]


def test_another_ptxas_compiles_anew(directory):
    script = """
import os, torch
from tests.kernels.compile_for_gpu import problem_for
from triton.backends.nvidia import compiler as nvidia
from compiled_attn.problem.layout import Layout
from compiled_attn.kernels.steps.in_place import describe_accumulation
from compiled_attn.kernels.triton_common import compiler
device = problem_for("", "sm86", torch.float16, [8]).scores.device
(launch,) = describe_accumulation(*[Layout.packed(torch.float32, (9, 8))] * 2, device).steps
for version in ("one", "one", "another"):
    nvidia.CUDABackend.hash = lambda self: version
    compiler.compile_cubin.cache_clear()
    launch.kernel.cubin(launch.args, device)
    print(len(os.listdir(os.environ["COMPILED_ATTN_CACHE_DIR"])))
"""
    assert run_python("-c", script, COMPILED_ATTN_CACHE_DIR=str(directory)).split() == ["1", "1", "2"]


BROKEN_NVRTC = {
    "libnvrtc.so": lambda: mock.patch.object(
        compiler.nvrtc, "nvrtcVersion", side_effect=RuntimeError("no libnvrtc.so")
    ),
    "the driver takes only 11": lambda: mock.patch.object(compiler, "newest_cuda_major", return_value=11),
    "--std": lambda: mock.patch.object(compiler, "_FLAGS", ("--std=c++99",)),  # as an old one meets c++20
}


@pytest.mark.parametrize("cause", BROKEN_NVRTC)
def test_without_a_working_nvrtc_triton_takes_over(cause):
    problem = problem_for("causal", "sm90", torch.bfloat16, [128])
    assert plan(problem).name == "hopper"
    compiler.has_nvrtc.cache_clear()
    try:
        with BROKEN_NVRTC[cause](), pytest.warns(UserWarning, match=f"(?s)NVRTC is unusable.*{cause}") as caught:
            assert [plan(problem).name for _ in range(2)] == ["triton"] * 2
            assert "working NVRTC" in BACKENDS["hopper"].refusal(problem)
    finally:
        compiler.has_nvrtc.cache_clear()
    assert len(caught) == 1


@pytest.mark.gpu
def test_a_cold_cache_and_then_a_corrupt_one(directory):
    script = """
import torch
from tests.support import Backend, assert_flash_matches
assert_flash_matches(*Backend("", "cuda", torch.bfloat16).qkv(200))
"""
    run_python("-c", script, COMPILED_ATTN_CACHE_DIR=str(directory))
    sizes = {path: path.stat().st_size for path in directory.iterdir()}
    for path, size in sizes.items():
        os.truncate(path, size // 2)
    run_python("-c", script, COMPILED_ATTN_CACHE_DIR=str(directory))
    assert sizes and all(path.stat().st_size > size // 2 for path, size in sizes.items())
