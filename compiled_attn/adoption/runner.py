"""Runs a program as Python would, after `install()`."""

from __future__ import annotations

import builtins
import functools
import io
import multiprocessing.spawn
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder, SourceFileLoader, SourcelessFileLoader
from types import ModuleType, TracebackType
from typing import Any, NoReturn

from compiled_attn.adoption import install

USAGE = """usage: python -m compiled_attn program.py [ARGS]   runs the program after compiled_attn.install()
       python -m compiled_attn -m MODULE [ARGS]    likewise, a module
       python -m compiled_attn                     prints a report of this machine, with a self-test
       python -m compiled_attn --benchmark         checks and times the kernels on this GPU, beside torch's"""
# What `python -m` itself calls. runpy's public functions take `__main__` away again before threads and `atexit` end.
_run_module_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]


def run(arguments: Sequence[str]) -> None:
    """`arguments` are those that would follow `python`."""
    first, *rest = arguments
    if first.startswith("-m") and len(first) > 2:
        first, rest = "-m", [first[2:], *rest]
    if first in ("-h", "--help"):
        print(USAGE)
        return
    if first.startswith("-") and not (first == "-m" and rest):
        _refuse(f"expected a program or -m MODULE, got {first}. Python's own options go before its -m\n{USAGE}")
    _install_with_children()
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    try:
        if first == "-m":
            module, *rest = rest
            sys.argv[:] = ["-m", *(_with_our_workers(rest) if module == "torch.distributed.run" else rest)]
            _run_module_as_main(module)
        else:
            sys.argv[:] = [first, *rest]
            _run_path(os.path.join(os.getcwd(), first), main)
    except SystemExit:
        raise
    except BaseException:
        sys.excepthook = functools.partial(_show_without_our_frames, sys.excepthook)
        raise


def _run_path(path: str, main: ModuleType) -> None:
    has_safe_path = sys.flags.isolated or getattr(sys.flags, "safe_path", False)
    if not has_safe_path:
        del sys.path[0]  # the working directory, which `-m` put there
    if pkgutil.get_importer(path) is not None:  # a folder or a zip file
        sys.path.insert(0, path)
        _forget_shadowed_modules([path])
        _run_module_as_main("__main__", alter_argv=False)
        return
    if not has_safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        _forget_shadowed_modules(sys.path[:1])
    try:
        with io.open_code(path) as file:
            contents = file.read()
    except OSError as error:
        _refuse(f"can't open file {path!r}: [Errno {error.errno}] {error.strerror}")
    code = pkgutil.read_code(io.BytesIO(contents))
    loader = SourceFileLoader if code is None else SourcelessFileLoader
    vars(main).update(__file__=path, __cached__=None, __loader__=loader("__main__", path))
    exec(code or compile(contents, path, "exec", dont_inherit=True), vars(main))


def _forget_shadowed_modules(path: Sequence[str]) -> None:
    """We import more of the standard library than torch does, and a program may have its own `statistics.py`."""
    names = list(sys.modules)  # in the order in which their imports ended
    shadowed = set()
    for name in sys.stdlib_module_names.intersection(names[names.index("torch") :]):
        loaded, found = getattr(sys.modules[name], "__spec__", None), PathFinder.find_spec(name, path)
        if loaded and found and loaded.has_location and found.has_location and loaded.origin != found.origin:
            shadowed.add(name)
    for name in names:
        if name.partition(".")[0] in shadowed:
            del sys.modules[name]


def _refuse(message: str) -> NoReturn:
    print(f"compiled_attn: {message}", file=sys.stderr)
    sys.exit(2)


def _show_without_our_frames(hook: Any, kind: type, error: BaseException, frames: TracebackType | None) -> None:
    sys.excepthook, rest = hook, frames
    while rest is not None:
        if rest.tb_frame.f_globals is globals():
            frames = rest.tb_next
        rest = rest.tb_next
    hook(kind, error.with_traceback(frames), frames)


def _with_our_workers(arguments: list[str]) -> list[str]:
    """torchrun's arguments, changed so that it starts each worker through `python -m compiled_attn`."""
    from torch.distributed.run import parse_args

    options = parse_args(arguments)
    script = options.training_script
    if options.no_python or options.run_path or script == "compiled_attn":
        return arguments
    before_its_own = arguments[: len(arguments) - len(options.training_script_args)]
    place = max(index for index, argument in enumerate(before_its_own) if argument == script)
    ours = ["compiled_attn", "-m"] if options.module else ["-m", "compiled_attn"]
    return [*arguments[:place], *ours, *arguments[place:]]


def _install_with_children() -> None:
    """A child that multiprocessing spawns is a new interpreter. It unpickles these data before it loads the program."""
    install()
    preparation_data = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: preparation_data(name) | {"compiled_attn": _InChild()}
    if "forkserver" in multiprocessing.get_all_start_methods():
        multiprocessing.set_forkserver_preload(["compiled_attn"])  # by default it may load the program, too early


def _start_child(parents_path: Sequence[str]) -> None:
    _install_with_children()
    _forget_shadowed_modules(parents_path)


class _InChild:
    def __reduce__(self) -> tuple[Any, ...]:
        return _start_child, (sys.path,)
