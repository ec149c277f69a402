"""The package's imports go one way, and its modules say what they are for."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "softdp"
# Each may import only from itself and from those before it.
LAYERS = [
    "_core", "_backend", "_regularisers", "_transitions", "_expectations", "_model", "_linear",
    "_solvers", "_api", "_build", "problems", "_projection", "continuous", "irl", "_io", "_sweep",
    "plot", "_cli", "__main__",
]  # fmt: skip


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


TREES = {name_of(path): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
INNER = set(TREES) - {"softdp"}


def imports(module):
    """The package's modules that this one imports, inside functions too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in TREES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names if node.module in TREES else ():
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in TREES and node.module != "softdp" else node.module


def test_imports_go_one_way_and_never_to_the_root():
    for module in INNER:
        allowed = LAYERS[: LAYERS.index(module.split(".")[1]) + 1]
        for imported in imports(module):
            assert imported != "softdp", f"{module} imports from the root"
            assert imported.split(".")[1] in allowed, f"{module} imports {imported}"


def test_no_modules_import_each_other():
    try:
        TopologicalSorter({module: set(imports(module)) for module in INNER}).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_every_module_has_a_docstring():
    assert [name for name, tree in TREES.items() if not ast.get_docstring(tree)] == []
