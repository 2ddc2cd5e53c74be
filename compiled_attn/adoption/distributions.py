"""What `importlib.metadata` says of flash-attn. Libraries ask it, and do not just try the import."""

from __future__ import annotations

import importlib.metadata
import re
import sys
from pathlib import Path
from typing import Any


class StandIn(importlib.metadata.Distribution):
    """A distribution that exists in this process only."""

    def __init__(self, name: str, version: str, *modules: str) -> None:
        self.modules = modules
        summary = f"compiled_attn's own kernels, standing in for {name}"
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: {summary}\n",
            "top_level.txt": "\n".join(modules),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path

    def answers_to(self, name: str | None) -> bool:
        return name is None or re.sub(r"[-_.]+", "-", name).lower() == self.name


# The first release of the series whose interface we follow, as xFormers raises at any version that is new to it.
FLASH_ATTN_2 = StandIn("flash-attn", "2.8.0", "flash_attn", "flash_attn_2_cuda")
FLASH_ATTN_3 = StandIn("flash-attn-3", "3.0.0", "flash_attn_3", "flash_attn_interface")


def refresh_transformers() -> None:
    """If it is already imported, it remembers what it found."""
    if (probes := sys.modules.get("transformers.utils.import_utils")) is None:
        return
    for name, value in list(vars(probes).items()):
        if name == "PACKAGE_DISTRIBUTION_MAPPING":
            value.update(importlib.metadata.packages_distributions())
        elif ("flash_attn" in name or "distribution" in name) and hasattr(value, "cache_clear"):
            value.cache_clear()
    loader: Any = sys.modules.get("transformers.modeling_flash_attention_utils")
    if (loaded := getattr(loader, "_loaded_implementation", None)) in ("flash_attention_2", "flash_attention_3"):
        loader._loaded_implementation = None
        loader.lazy_import_flash_attention(loaded)
