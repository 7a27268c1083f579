"""Imports follow the layer order in docs/architecture.md."""

import ast
import re

import gpiqa_ort
from tests.support.environment import ROOT

PACKAGE = ROOT / "gpiqa_ort"
LAYERS = re.findall(
    r"^\| `gpiqa_ort/(\w+)/`", (ROOT / "docs/architecture.md").read_text("utf-8"), re.MULTILINE
)


def iter_imports(path):
    """Yield dotted names, including function-level imports and `module:name` subprocess targets."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and re.fullmatch(
            r"gpiqa_ort[\w.]+:\w+", str(node.value)
        ):
            yield node.value


def get_layer_index(parts):
    """The package root exports the workflows, so it has their index."""
    return LAYERS.index(parts[0] if parts and parts[0] in LAYERS else "workflows")


def test_layers_import_only_lower_layers():
    assert sorted(LAYERS) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py"}
    for path in PACKAGE.glob("*/**/*.py"):
        importer_parts = path.relative_to(PACKAGE).parts
        for package_name, *parts in (name.split(".") for name in iter_imports(path)):
            assert package_name not in {"torch", "transformers", "optimum", "gpiqa_export"}, path
            if package_name == "gpiqa_ort":
                assert get_layer_index(parts) <= get_layer_index(importer_parts), (path, parts)
                assert (importer_parts[0], *parts[:1]) != ("engine", "benchmark"), path


def test_exporter_imports_no_layer_above_the_engine():
    for path in (ROOT / "export").rglob("*.py"):
        for package_name, *parts in (name.split(".") for name in iter_imports(path)):
            if package_name == "gpiqa_ort":
                assert get_layer_index(parts) <= LAYERS.index("engine"), (path, parts)


def test_no_layer_shadows_a_public_function():
    assert not set(LAYERS) & set(gpiqa_ort.__all__)
