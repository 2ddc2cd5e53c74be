"""The manual's code runs, and its links lead somewhere."""

import builtins
import inspect
import re
import symtable

import pytest

import compiled_attn
from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"), key=lambda page: (page.stem == "programs", page))]
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


def blocks_of(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def test_every_block_runs(tmp_path, monkeypatch):
    """A page is one program, and the one that calls `install()` goes last. TensorRT's block needs a GPU,
    and test_tensorrt.py makes the same call.
    """
    paths = [tmp_path / f"page_{page.stem}.py" for page in PAGES]
    for page, path in zip(PAGES, paths, strict=True):
        path.write_text("".join(block for block in blocks_of(page) if "tensorrt" not in block))
    monkeypatch.chdir(tmp_path)
    printed = run_python("-c", "import runpy, sys; [*map(runpy.run_path, sys.argv[1:])]", *paths, **ONE_RANK, **ON_CPU)
    assert (tmp_path / "model.pt2").exists()
    (shown,) = blocks_of(ROOT / "docs" / "fusion.md", "text")
    for line in shown.splitlines():
        assert " ".join(line.removeprefix("model").removesuffix("...").split()) in " ".join(printed.split())


def test_each_recipe_needs_only_the_opening_lines(tmp_path):
    opening, *recipes = (ROOT / "docs" / "recipes.md").read_text().split("\n## ")
    for recipe in recipes:
        (page := tmp_path / "page.md").write_text(f"{opening}\n{recipe}")
        module = symtable.symtable("".join(blocks_of(page)), "recipe", "exec")
        defined = {x.get_name() for x in module.get_symbols() if x.is_assigned() or x.is_imported()}
        assert set(globals_in(module)) <= defined | set(dir(builtins)), recipe.splitlines()[0]


def globals_in(table):
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global())
    for child in table.get_children():
        yield from globals_in(child)


def test_the_signature_of_flash():
    def parameters(function):
        return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]

    exec(blocks_of(ROOT / "docs" / "flash.md")[1], scope := {})
    assert parameters(scope["flash"]) == parameters(compiled_attn.flash) == parameters(compiled_attn.flash_with_lse)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]
