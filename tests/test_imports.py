"""Imports run one way between the parts of the package."""

import ast
import graphlib
import importlib
import re

import pytest

from tests.support import ROOT

# Each may import itself and those before it.
PARTS = ["settings", "torch_internals", "variant", "problem", "runtime", "kernels", "ops", "lowering", "adoption"]
PUBLIC = ["distributed", "flash_attn", "tensorrt", "transformers"]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "compiled_attn").rglob("*.py")
}


def imports_of(module):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def part_of(module):
    return [*module.split("."), None][1]


def test_every_module_belongs_to_a_part():
    assert set(map(part_of, MODULES)) == {*PARTS, *PUBLIC, "__main__", "diagnostics", None}


@pytest.mark.parametrize("part", [*PARTS, *PUBLIC])
def test_a_part_imports_only_those_before_it(part):
    allowed = PARTS[: PARTS.index(part) + 1] if part in PARTS else [*PARTS, part, None]
    for module in (module for module in MODULES if part_of(module) == part):
        for name in imports_of(module):
            assert name not in MODULES or part_of(name) in allowed, f"{module} imports {name}"
            if part in ("variant", "problem", "runtime", "kernels"):
                assert not name.startswith(("torch.fx", "compiled_attn.torch_internals.compiler")), (
                    f"{module} imports {name}"
                )


def test_private_names_of_torch_stay_in_one_package():
    private = re.compile(
        r"\b(torch|Tensor|forward_ad)(\.(?!compiled_attn)\w+)*\._[A-Za-z]|from torch\S* import .*\b_[a-z]"
    )
    for module, path in MODULES.items():
        lines = ast.unparse(ast.parse(path.read_text())).splitlines() if part_of(module) != "torch_internals" else ()
        assert not [line for line in lines if private.search(line) and "`torch._" not in line], module


@pytest.mark.parametrize("folder", ["cuda.hopper", "cuda.ampere", "vendor", "triton"])
def test_only_the_plan_imports_a_back_end(folder):
    inside = f"compiled_attn.kernels.{folder}."
    importers = {module for module in MODULES if any(f"{name}.".startswith(inside) for name in imports_of(module))}
    assert {module for module in importers if not module.startswith(inside)} == {"compiled_attn.kernels.plan"}


@pytest.mark.parametrize(("folder", "others"), [("graph", []), ("sites", ["graph"])])
def test_reading_a_graph_needs_no_later_step(folder, others):
    allowed = tuple(f"compiled_attn.lowering.{name}" for name in (folder, *others))
    for module in (module for module in MODULES if module.startswith(allowed[0])):
        for name in imports_of(module):
            assert part_of(name) != "lowering" or name.startswith(allowed), f"{module} imports {name}"


def test_no_modules_import_each_other():
    graph = {module: set(imports_of(module)) & MODULES.keys() - {module} for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()


def test_the_public_names():
    """Programs rely on these. A name may be added, and never removed."""
    names = {
        "": "aoti_compile_and_package batch_invariant disable enable explain flash flash_kvcache flash_varlen "
        "flash_with_lse install merge use_kernel",
        ".distributed": "all_to_all_attention gather_sequence ring_attention shard_sequence",
        ".flash_attn": "flash_attn_combine flash_attn_func flash_attn_kvpacked_func flash_attn_qkvpacked_func "
        "flash_attn_varlen_func flash_attn_varlen_kvpacked_func flash_attn_varlen_qkvpacked_func "
        "flash_attn_with_kvcache get_scheduler_metadata",
    }
    for module, listed in names.items():
        assert importlib.import_module(f"compiled_attn{module}").__all__ == listed.split()
