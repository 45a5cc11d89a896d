"""No module of the package imports itself through others, even in a function or for annotations.

import-linter checks the layers. This checks inside them too.
"""

import ast
import graphlib
import pathlib

import pytest

SOURCE = pathlib.Path(__file__).parents[1] / "src"


def imports(root):
    """The modules that each one imports. `from a import b` is of `a.b`, if that is a module."""
    paths = {}
    for path in root.rglob("*.py*"):
        if path.suffix in (".py", ".pyi"):
            name = ".".join(path.relative_to(root).with_suffix("").parts)
            paths[name.removesuffix(".__init__")] = path
    graph = {name: set() for name, path in paths.items() if path.suffix == ".py"}
    for name, targets in graph.items():
        for node in ast.walk(ast.parse(paths[name].read_text())):
            if isinstance(node, ast.Import):
                targets.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{name} has a relative import"
                members = [f"{node.module}.{alias.name}" for alias in node.names]
                targets.update(each if each in paths else node.module for each in members)
    return graph


def check(root):
    graphlib.TopologicalSorter(imports(root)).prepare()


def test_there_is_no_import_cycle():
    assert "coterie._errors" in imports(SOURCE)["coterie._group"]
    check(SOURCE)


def test_only_the_command_line_imports_the_package_itself():
    """Its names come from all layers, so that would be a way round their order."""
    users = [name for name, targets in imports(SOURCE).items() if "coterie" in targets]
    assert [name for name in users if not name.startswith("coterie._tools.")] == []


@pytest.mark.parametrize(
    "back", ["if TYPE_CHECKING:\n    from p.a import A", "def f():\n    from p import a"]
)
def test_a_hidden_cycle_is_found(tmp_path, back):
    (tmp_path / "p").mkdir()
    (tmp_path / "p/a.py").write_text("import p.b")
    (tmp_path / "p/b.py").write_text(back)
    with pytest.raises(graphlib.CycleError):
        check(tmp_path)
