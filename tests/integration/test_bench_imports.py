"""bench/ is not type-checked, so these tests detect imports that a rename has broken."""

import ast
import importlib
import pkgutil

from tests.support.environment import ROOT


def test_every_suite_has_a_results_file_and_a_table_in_the_docs():
    suites = importlib.import_module("bench.__main__").SUITES
    page = (ROOT / "docs/performance.md").read_text("utf-8")
    # bench.arm is a program of its own, because it counts instructions rather than seconds.
    assert {path.stem for path in ROOT.glob("bench/results/*.json")} == {*suites, "arm"}
    assert [name for name in suites if f"<!-- {name} -->" not in page] == []


def test_driver_imports_resolve():
    names = [
        f"{node.module}:{alias.name}"
        for path in ROOT.glob("bench/drivers/*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gpiqa")
        for alias in node.names
    ]
    assert names
    for name in names:
        pkgutil.resolve_name(name)
