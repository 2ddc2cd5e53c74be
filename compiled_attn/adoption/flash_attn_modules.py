"""Makes flash-attn's modules import as ours, in front of any real ones, whose other contents stay within reach."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from compiled_attn.adoption.distributions import FLASH_ATTN_2, FLASH_ATTN_3, StandIn, refresh_transformers

# Each module, with the one of ours whose `__all__` it gets.
_REPLACED = {
    "flash_attn": "compiled_attn.flash_attn",
    "flash_attn.bert_padding": "compiled_attn.flash_attn.padding",
    "flash_attn.flash_attn_interface": "compiled_attn.flash_attn.version2",
    "flash_attn.layers.rotary": "compiled_attn.flash_attn.rotary",
    "flash_attn_3.flash_attn_interface": "compiled_attn.flash_attn.version3",
    "flash_attn_interface": "compiled_attn.flash_attn.version3",
}
# Libraries import these unguarded once they find flash-attn, so they are ours where there is no real one.
_SUPPLIED = {
    "flash_attn.ops.triton.rotary": "compiled_attn.flash_attn.rotation",
    "flash_attn_2_cuda": "compiled_attn.flash_attn.extension",
}
_SOURCES = _REPLACED | _SUPPLIED
_PACKAGES = {name.rsplit(".", depth)[0] for name in _SOURCES for depth in range(1, name.count(".") + 1)}
_VERSIONS = {"flash_attn": FLASH_ATTN_2.version, "flash_attn_3": FLASH_ATTN_3.version}


def install() -> None:
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, finder := _Finder())
    for name in _REPLACED:
        if (module := sys.modules.get(name)) is not None and not finder.is_the_programs_own(name):
            # The real functions that the program already holds go on using the real module's private names.
            vars(module).update({key: x for key, x in _contents(name).items() if _is_free(module, key)})
    refresh_transformers()


def _is_free(module: ModuleType, key: str) -> bool:
    is_private = (key.startswith("_") and key != "__version__") or key == "flash_attn_gpu"
    return not (is_private and key in vars(module))


def _contents(name: str) -> dict[str, Any]:
    contents = {"__version__": _VERSIONS[name]} if name in _VERSIONS else {}
    if name in _SOURCES:
        source = importlib.import_module(_SOURCES[name])
        contents |= {key: getattr(source, key) for key in source.__all__}
    return contents


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (name not in _SOURCES and name not in _PACKAGES) or self.is_the_programs_own(name):
            return None
        real = self._real_spec(name, path)
        if real is not None and name not in _REPLACED:
            return None
        spec = ModuleSpec(name, _Loader(real), origin="compiled_attn", is_package=name in _PACKAGES)
        if real is not None and real.submodule_search_locations is not None:
            spec.submodule_search_locations = list(real.submodule_search_locations)
        return spec

    def find_distributions(self, context: Any = importlib.metadata.DistributionFinder.Context()) -> Iterator[StandIn]:  # noqa: B008
        if list(context.path) == sys.path:  # whoever names a folder asks what lies in it
            for distribution in (FLASH_ATTN_2, FLASH_ATTN_3):
                if distribution.answers_to(context.name) and not self.is_the_programs_own(distribution.modules[0]):
                    yield distribution

    def is_the_programs_own(self, name: str) -> bool:
        """A program may call one of its own files `flash_attn`. flash-attn 4's package has no `__init__.py`."""
        if name.partition(".")[0] != "flash_attn":
            return False
        real = self._real_spec("flash_attn", None)
        if real is None or real.origin is None:
            return False
        folders = real.submodule_search_locations or []
        return not any(PathFinder.find_spec(part, folders) for part in ("flash_attn_interface", "cute"))

    def _real_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """Of the finders after this one only, since one before it may be asking them all in turn."""
        others = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        return next(filter(None, (finder.find_spec(name, path) for finder in others)), None)


class _Loader(Loader):
    def __init__(self, real: ModuleSpec | None) -> None:
        self.real = real

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        vars(module).update(_contents(name), __file__=__file__, __doc__=f"compiled_attn's stand-in for {name}.")
        if name == "flash_attn":
            importlib.import_module("flash_attn.flash_attn_interface")  # programs reach it as an attribute
        elif self.real is not None and self.real.loader is not None:
            # Programs may need its other names, or the ops that it registers. It may be built for another torch.
            with contextlib.suppress(Exception):
                self.real.loader.exec_module(real := importlib.util.module_from_spec(self.real))
                vars(module).update({key: x for key, x in vars(real).items() if key not in vars(module)})
