"""`python -m compiled_attn program.py` beside `python program.py`."""

import os
import subprocess
import sys

import pytest

from compiled_attn.adoption import runner
from compiled_attn.diagnostics import bug_report
from tests.support import ROOT, run_python

# With a file of its own that has flash-attn's name.
DESCRIBES_ITSELF = """
import atexit, pickle, sys
import flash_attn

class Own: pass

print(sys.argv, sys.path, sorted(globals()), __name__, __file__, __package__, type(__loader__), flash_attn.whose)
print(__spec__ and __spec__.name, sys.modules["__main__"].Own is Own)
atexit.register(lambda: print(pickle.loads(pickle.dumps(Own)), sys.argv))
if sys.argv[-1] == "exit":
    sys.exit(7)
raise KeyError("the program's own")
"""
SPAWNS = """
import multiprocessing, sys
import flash_attn

def child():
    print("child", flash_attn.flash_attn_func.__module__, sys.argv[1:], flush=True)

if __name__ == "__main__":
    (process := multiprocessing.get_context("spawn").Process(target=child)).start()
    process.join()
    sys.exit(process.exitcode)
"""


def outcome(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH") or str(ROOT)])}
    result = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    return result.returncode, result.stdout, result.stderr[result.stderr.find("Traceback") :].strip()


@pytest.mark.parametrize(
    "arguments",
    [("inner/__main__.py", "-m", "--help", "--"), ("-m", "inner", "-h"), ("inner", "exit")],
    ids=["file", "module", "folder"],
)
def test_it_runs_as_python_would(tmp_path, arguments):
    (inner := tmp_path / "inner").mkdir()
    (inner / "__main__.py").write_text(DESCRIBES_ITSELF)
    ((tmp_path if arguments[0] == "-m" else inner) / "flash_attn.py").write_text("whose = 'its own'")
    expected = outcome(tmp_path, *arguments)
    assert expected[0] == (7 if "exit" in arguments else 1) and "its own" in expected[1]
    assert outcome(tmp_path, "-m", "compiled_attn", *arguments) == expected


def test_a_programs_own_module_may_have_a_standard_name(tmp_path):
    (tmp_path / "statistics.py").write_text("whose = 'its own'")
    source = SPAWNS.replace("import flash_attn", "import flash_attn\nfrom statistics import whose")
    (program := tmp_path / "program.py").write_text(source)
    assert "child compiled_attn.flash_attn" in run_python("-m", "compiled_attn", program)


def test_cuda_is_untouched_before_the_program_runs(tmp_path):
    """Even counting the GPUs fixes which are visible, and spoils a later fork."""
    (tmp_path / "program.py").write_text("import flash_attn, flash_attn_interface, flash_attn.layers.rotary")
    source = """if True:
        import runpy, torch
        asked = []
        torch._C._cuda_getDeviceCount = lambda: asked.append("count") or 0
        torch._C._cuda_init = lambda: asked.append("init")
        runpy.run_module("compiled_attn", run_name="__main__")
        print(asked)
    """
    assert run_python("-c", source, tmp_path / "program.py") == "[]\n"


def test_the_workers_of_torchrun_and_their_children(tmp_path):
    (program := tmp_path / "program.py").write_text(SPAWNS)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    assert "child compiled_attn.flash_attn ['-m', '1']" in run_python(
        "-m", "compiled_attn", *torchrun, program, "-m", 1
    )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("--nproc-per-node 2 a.py a.py", "--nproc-per-node 2 -m compiled_attn a.py a.py"),
        ("--role a -m a --lr 1", "--role a -m compiled_attn -m a --lr 1"),
        ("-m compiled_attn a.py", "-m compiled_attn a.py"),
        ("--no-python a.sh", "--no-python a.sh"),
    ],
)
def test_the_arguments_of_torchrun(given, expected):
    assert runner._with_our_workers(given.split()) == expected.split()


@pytest.mark.parametrize("arguments", [["-m"], ["-u", "program.py"]])
def test_options_are_refused(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        runner.run(arguments)
    assert "usage: python -m compiled_attn program.py" in capsys.readouterr().err


def test_the_report_says_whose_flash_attn_is(capsys, monkeypatch):
    monkeypatch.setattr(bug_report, "_check", lambda name, test: True)  # test_examples.py runs the self-test
    bug_report.report()
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("flash-attn")]
    assert len(lines) == 2 and all("compiled_attn's own kernels stand in for it" in line for line in lines)
