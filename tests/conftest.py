import gc
import os

import pytest
import torch

os.environ.update(COMPILED_ATTN_CHECK="1", COMPILED_ATTN_FUSE="always")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when the kernels are first imported
# For quicker builds, Inductor's C++ is scalar and its wrappers are not optimised.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ.setdefault("AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL", "O0")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Each worker has one core, and so has what it starts. Idle threads of numpy's or torch's would spin on another."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_collection_finish():
    """Python's collector would look at torch's million objects again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_runtest_teardown(item):
    """The float64 oracle takes up to 10 GB, and several workers share the GPU."""
    if item.get_closest_marker("gpu"):
        torch.cuda.empty_cache()


@pytest.fixture(scope="session", autouse=True)
def patched_interpreter():
    if os.environ.get("TRITON_INTERPRET") != "1":
        yield
        return
    from compiled_attn.kernels.triton_common.tuning import UNTUNED
    from tests import interpreter

    with pytest.MonkeyPatch.context() as patches:
        interpreter.amend(patches)
        patches.setitem(UNTUNED, (4, 64), UNTUNED[2, 64])  # float32's own tiles are small
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def without_earlier_forward_mode(monkeypatch):
    """Its first use closes the direct path for good, which would leave that untested."""
    monkeypatch.setattr("compiled_attn.ops.transforms._has_seen_forward_mode", False)


@pytest.fixture
def default_settings(monkeypatch):
    """But for `COMPILED_ATTN_FUSE`, without which programs of a test's size would not fuse."""
    monkeypatch.delenv("COMPILED_ATTN_CHECK")


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """Outputs and scratch start as NaN, or as a large integer, so that an element nobody wrote shows."""
    from compiled_attn.problem.layout import Layout
    from compiled_attn.torch_internals import eager

    def poison(dtype):
        return float("nan") if dtype.is_floating_point else dtype == torch.bool or torch.iinfo(dtype).max // 2

    def poisoned(tensor):
        if type(tensor) is torch.Tensor and torch._guards.detect_fake_mode() is None:
            tensor.fill_(poison(tensor.dtype))
        return tensor

    for owner, name in ((Layout, "empty"), (eager, "empty_on_current_gpu")):
        empty = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, empty=empty: poisoned(empty(*args)))


@pytest.fixture(
    params=[
        "reference-cpu-float32",
        "reference-cpu-bfloat16",
        "triton-cpu-float32",
        "triton-cpu-float16",
        "ampere-cpu-float16",
        *["hopper-cpu-float16"] * ("EMULATE_HOPPER" in os.environ),  # which is slow
        *(
            pytest.param(name, marks=pytest.mark.gpu)
            for name in (
                "triton-cuda-float32",
                "triton-cuda-float16",
                "hopper-cuda-bfloat16",
                "ampere-cuda-bfloat16",
                "ampere-cuda-float16-small",
            )
        ),
    ]
)
def backend(request):
    """A kernel, forced for the test, with a device and dtype that it takes."""
    from tests.support import Backend

    if request.param == "triton-cpu-float16" and request.node.get_closest_marker("interpreted_once"):
        pytest.skip("the interpreter is slow, and runs this in float32")
    with Backend.named(request.param).forced() as chosen:
        yield chosen


@pytest.fixture(params=[False, True], ids=["fastest", "deterministic"])
def either_mode(request):
    """Of the backward."""
    torch.use_deterministic_algorithms(request.param, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
