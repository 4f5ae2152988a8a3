"""The package as a whole: its layers, its public names, its wheel and its demo."""

import ast
import graphlib
import json
import os
import re
import shutil
import zipfile
from collections import defaultdict

import pytest

import trainhealth
from support.compiled import needs
from support.events import read_histograms, read_scalars, read_texts
from support.processes import ROOT, run_code, run_python

SOURCE = ROOT / "src/trainhealth"
MODULES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}
NO_PYTHON_MODULES = {"__version__", *(path.stem for path in SOURCE.rglob("*.c"))}
LAYERS = ["__main__", "__init__", "_cli", "_attach", "integrations", "_report", "_logs", "_guard"]
LAYERS += ["_rollback", "_layers", "_diagnose", "_batches", "_model", "_writer", "_watchdog"]
LAYERS += ["_values", "_rules", "_alerts", "_events", "_json"]
#: Private names of ours that torch or a framework has too, and that are used on their objects.
ALSO_IN_LIBRARIES = {
    "_buffers",
    "_fields",
    "_iterator",
    "_parameters",
    "_replace",
    "_timeout",
    "_values",
    "_version",
}
PROGRAM = """
    import torch, trainhealth
    from trainhealth._json import plain
    from trainhealth._values.histogram import cpu
    with trainhealth.SummaryWriter("runs") as writer:
        writer.add_histogram("h", torch.arange(9.0))
    assert trainhealth.dumps([1e999]) == '["Infinity"]'
    print(cpu.HAS_KERNEL + plain.HAS_COPIER, cpu.__file__)
"""


def depth(name):
    """Lower layers are deeper. The small shared modules are the deepest."""
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def imports_of(name, path):
    """Our modules that this one imports, also inside functions and for type checking alone."""
    package = path.relative_to(SOURCE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            base = [
                *(package[: len(package) - level + 1] if level else ()),
                *filter(None, [module]),
            ]
            for alias in node.names:
                imported = ".".join([*base, alias.name])
                owner = imported if imported in MODULES else imported.rpartition(".")[0]
                if owner in MODULES and owner != name and alias.name not in NO_PYTHON_MODULES:
                    yield owner


@pytest.fixture(scope="module")
def imports():
    return {name: set(imports_of(name, path)) for name, path in MODULES.items()}


def test_imports_point_down_only(imports):
    def layer(name):
        return [*name.split("."), "__init__"][1]

    edges = {(layer(user), layer(used)) for user in imports for used in imports[user]}
    assert ("_writer", "_events") in edges
    assert {(user, used) for user, used in edges if depth(used) < depth(user)} == set()


def test_no_files_import_each_other_in_a_cycle(imports):
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises for a cycle
    assert order.index("trainhealth._writer.recorder") < order.index("trainhealth._writer.writer")


def private_members(tree):
    """The private names that classes define, and those that are used on other objects."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.ClassDef(body=body):
                defined |= {getattr(it, "name", "") for it in body}
                defined |= {it.target.id for it in body if isinstance(it, ast.AnnAssign)}
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self" | "cls")):
                pass
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                used.add(name)
            case ast.ImportFrom(level=level, module=str(), names=names) if level:
                used |= {it.name for it in names}
    defined |= {getattr(it, "name", "") for it in tree.body}
    return [{it for it in names if re.match("_[^_]", it)} for names in (defined, used)]


def trespasses(sources):
    """Given (package, code) pairs: the uses of a private name that only another package defines."""
    defined, used = defaultdict(set), defaultdict(set)
    for package, code in sources:
        for names, found in zip((defined, used), private_members(ast.parse(code)), strict=True):
            names[package] |= found
    ours = set().union(*defined.values()) - ALSO_IN_LIBRARIES
    return {(package, name) for package in used for name in used[package] & ours - defined[package]}


def test_no_package_uses_the_private_members_of_another():
    example = [("a", "class A:\n    def _hidden(self): ..."), ("b", "thing._hidden()")]
    assert trespasses(example) == {("b", "_hidden")}
    paths = SOURCE.rglob("*.py")
    assert trespasses((it.relative_to(SOURCE).parts[0], it.read_text()) for it in paths) == set()


def test_the_root_the_json_functions_alerts_and_the_command_line_need_no_torch():
    program = """
        import importlib, pkgutil, sys, trainhealth
        assert not {"numpy", "orjson"} & set(sys.modules)
        trainhealth.dumps, trainhealth.Webhook, trainhealth.Counts, trainhealth.NonFiniteLossError
        for name in ("_cli", "_report", "_logs", "_rules", "_alerts", "_events", "_json"):
            package = importlib.import_module(f"trainhealth.{name}")
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                importlib.import_module(module.name)
        print("torch" in sys.modules)
    """
    assert run_code(program).stdout == "False\n"


def test_the_public_names_resolve_and_there_are_no_others():
    assert all(getattr(trainhealth, name).__name__ == name for name in trainhealth.__all__)
    public = {name for name in dir(trainhealth) if not name.startswith("_")}
    assert public - {"integrations"} == set(trainhealth.__all__)
    modules = {path.relative_to(SOURCE).as_posix() for path in SOURCE.rglob("*.py")}
    assert {name for name in modules if "/_" not in f"/{name}"} == {
        "integrations/lightning.py",
        "integrations/huggingface.py",
    }
    with pytest.raises(AttributeError, match="Summarywriter"):
        trainhealth.Summarywriter  # noqa: B018


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sdist")
    run_python("-m", "build", "--sdist", "--no-isolation", "--outdir", directory, ROOT)
    return next(directory.glob("*.tar.gz"))


def build_wheel(sdist, directory, **variables):
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]
    run_python("-m", "pip", "wheel", *options, sdist, cwd=directory, env=os.environ | variables)
    return zipfile.ZipFile(next(directory.glob("*.whl")))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    with build_wheel(sdist, tmp_path_factory.mktemp("wheel")) as opened:
        yield opened


def compiled_modules(wheel, directory):
    """Use the package in a wheel, and count the C modules that it has loaded."""
    wheel.extractall(directory / "site")
    options = {"cwd": directory, "env": {**os.environ, "PYTHONPATH": str(directory / "site")}}
    answer, _, where = run_code(PROGRAM, **options).stdout.partition(" ")
    assert where.startswith(str(directory))
    assert read_histograms(directory / "runs")["h"][0][1].sum == 36
    return int(answer)


def test_the_c_modules_are_built_from_the_sdist(wheel, tmp_path):
    needs(shutil.which("cc"), "a C compiler")
    assert compiled_modules(wheel, tmp_path) == 2


def test_with_no_compiler_the_build_succeeds_and_the_package_works(sdist, tmp_path):
    with build_wheel(sdist, tmp_path, CC=str(tmp_path / "missing")) as wheel:
        assert compiled_modules(wheel, tmp_path) == 0


def test_the_wheel_carries_types_styles_a_licence_and_the_command(wheel):
    names = {name.rpartition("/")[2]: name for name in wheel.namelist()}
    assert {"py.typed", "LICENSE", *(it.name for it in SOURCE.rglob("*.css"))} <= names.keys()
    assert b"trainhealth = trainhealth._cli:main" in wheel.read(names["entry_points.txt"])


def test_the_demo_runs_from_the_wheel_outside_the_checkout(wheel, tmp_path):
    wheel.extractall(tmp_path / "site")
    shutil.copy(ROOT / "examples/demo.py", tmp_path)
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(tmp_path / "site")}}
    where = run_code("import trainhealth; print(trainhealth.__file__)", **options).stdout
    assert where.startswith(str(tmp_path))
    output = run_python("demo.py", **options).stdout

    (run,) = (tmp_path / "runs").iterdir()
    saved = json.loads((run / "metadata.json").read_text(), parse_constant=pytest.fail)
    losses = [float(value) for value in saved["trainhealth"]["histories"]["train/loss"]["values"]]
    assert min(losses[:-5]) < losses[0] / 2, "the model learns before it dies"
    assert all(not loss < float("inf") for loss in losses[-5:])
    assert len(read_scalars(run)["train/loss"]) == len(losses) - 5 == saved["stopped_at"] - 4
    assert "weights/0.weight" in read_histograms(run)
    assert "alerts/stopped/text_summary" in read_texts(run)
    assert "5 steps in a row" in output
    assert f"--logdir runs/{run.name}" in output
    assert "dead" in run_python("-m", "trainhealth", "report", run, check=False, **options).stdout

    repaired = read_scalars(run / "with-rollback")
    assert repaired["rollback/count"][-1][1] >= 1
    assert repaired["train/loss"][-1][0] > saved["stopped_at"] + 400
    assert min(loss for _, loss in repaired["train/loss"][-100:]) < losses[0] / 2
    assert "Finished all" in output
