"""docs/reference.md lists exactly what is public, so neither can change without the other."""

import enum
import importlib.metadata
import inspect
import pkgutil
import re

import pytest
import typer.main
from manual import ROOT, output_of

import coterie
import coterie.iter
from coterie._tools.cli import app

MODULES = [
    "coterie",
    "coterie.iter",
    "coterie.jax",
    "coterie.mpi",
    "coterie.torch",
    "coterie.train",
]
# Their constructors are not public.
MADE_BY_CALLS = {"Batch", "Group", "ParallelIterator", "Publication", "Window", "Work"}
# Set by a constructor, so their class doesn't show them.
ATTRIBUTES = {
    "LocalIterator": ["name"],
    "ParallelIterator": ["name"],
    "ShardedOptimizer": ["param_groups"],
}
PAGE = (ROOT / "docs/reference.md").read_text()


def listed(heading):
    """The first cell of each row under a heading of the reference."""
    sections = re.split(r"^## ", PAGE, flags=re.M)
    (section,) = (text for text in sections if text.startswith(f"{heading}\n"))
    return sorted(re.findall(r"^\| \[`(.*?)`\]\(", section, re.M))


def call_of(name, function):
    parameters = inspect.signature(function).parameters.values()
    hidden = "self", "_ray_trace_ctx"  # Ray adds that to a class once it has been an actor's.
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in hidden]
    text = str(inspect.Signature(bare)).replace("<class 'float'>", "float").replace("'", '"')
    return name + text.replace("timeout=None, async_op=False", "…")


def entries_of(name, value):
    if name in ("MPI", "rc"):  # Their own names are mpi4py's.
        return [name]
    if not inspect.isclass(value):
        return [call_of(name, value)]
    if issubclass(value, Exception | enum.Enum | tuple):
        return [name]
    entries = [name if name in MADE_BY_CALLS else call_of(name, value.__init__)]
    entries += [f"{name}.{field}" for field in ATTRIBUTES.get(name, [])]
    for key, member in inspect.getmembers(value):
        is_for_asyncio = name == "Work" and key in ("send", "throw", "close")
        if not key.startswith("_") and not is_for_asyncio:
            entries.append(
                call_of(f"{name}.{key}", member) if callable(member) else f"{name}.{key}"
            )
    return entries


def names_of(module):
    module = importlib.import_module(module)
    return [
        entry for name in module.__all__ for entry in entries_of(name, getattr(module, name, None))
    ]


def commands():
    def with_options(words, command):
        options = [option for option in command.params if option.param_type_name == "option"]
        return [f"{words} {', '.join(option.opts)}" for option in options]

    main = typer.main.get_command(app)
    entries = with_options("coterie", main)
    for name, command in main.commands.items():
        entries += [f"coterie {name}", *with_options(name, command)]
    return entries


@pytest.mark.parametrize("module", MODULES)
def test_names_and_signatures(module):
    assert listed(f"`{module}`") == sorted(names_of(module))


def test_ops_and_what_errors_carry():
    def words_of(name, pattern):
        return sorted(re.findall(pattern, re.search(rf"^\| \[`{name}`\](.*)", PAGE, re.M)[1]))

    assert words_of("ReduceOp", r"`([A-Z]+)`") == sorted(coterie.ReduceOp.__members__)
    errors = [getattr(coterie, name) for name in coterie.__all__ if name.endswith("Error")]
    for error in [*errors, coterie.iter.ShardError]:
        fields = sorted(field for field in vars(error("")) if not field.startswith("_"))
        assert words_of(error.__name__, r"`\.(\w+)`") == fields
        assert f"{error.__name__}`" in (ROOT / "docs/errors.md").read_text()


def test_no_other_module_is_public():
    found = pkgutil.iter_modules(coterie.__path__, "coterie.")
    assert ["coterie", *sorted(info.name for info in found if "._" not in info.name)] == MODULES
    inside = [ROOT.glob(f"src/{module.replace('.', '/')}/[!_]*.py") for module in MODULES]
    assert [path.name for paths in inside for path in paths] == ["MPI.py"]


def test_what_needs_no_import_of_its_own():
    code = (
        "import coterie, sys; coterie.iter.from_range, coterie.train.LossScaler;"
        "print(coterie.__version__, hasattr(coterie, 'torch'), 'torch' in sys.modules)"
    )
    assert output_of("-c", code).split() == [
        importlib.metadata.version("coterie"),
        "False",
        "False",
    ]
    assert [name for name in dir(coterie) if not name.startswith("__")] == sorted(coterie.__all__)


def test_commands_and_options():
    assert listed("Commands") == sorted(commands())


def test_settings():
    sources = [*ROOT.glob("src/**/*.py"), *ROOT.glob("native/**/*.?pp")]
    read = {name for path in sources for name in re.findall(r'"(COTERIE_\w+)"', path.read_text())}
    assert listed("Settings") == sorted(read)
