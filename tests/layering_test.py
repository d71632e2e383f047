"""Dependencies point one way, between modules and between their folders."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

# What each C++ folder may include, and with it all that those may include.
BELOW = {
    "core/base": [],
    "core/kernels": [],
    "core/device": ["core/base", "core/kernels"],
    "core/cpu": ["core/device"],
    "core/cuda": ["core/device"],
    "core/testing": ["core/cpu", "core/cuda"],
    "comm/collective": ["core/cpu", "core/cuda"],
    "comm/health": ["comm/collective"],
    "comm/shm": ["comm/health"],
    "comm/gloo": ["comm/collective"],
    "comm/hosts": ["comm/shm"],
    "comm/nccl": ["comm/health"],
    "comm/start": ["comm/hosts"],
    "comm/testing": ["comm/hosts", "comm/nccl", "core/testing"],
    "aio": ["core/cpu", "core/cuda"],
    "zero/layout": ["aio", "comm/health"],
    "zero/checkpoint": ["aio", "comm/health"],
    "zero/memory": ["zero/layout"],
    "zero/planner": ["zero/memory"],
    "zero/tiers": ["zero/memory"],
    "zero/state": ["zero/tiers"],
    "zero/weights": ["zero/planner", "zero/state"],
    "zero/gradients": ["zero/state"],
    "zero/optimizer": ["zero/gradients", "zero/weights"],
    "zero/profile": ["zero/planner", "zero/state"],
    "zero": ["zero/checkpoint", "zero/optimizer", "zero/profile"],
    "zero/start": ["comm/nccl", "comm/start", "zero"],
    "sdk/shardline": [],
    "sdk": ["zero/start"],
    "tools/cli": ["zero/start"],
    "torch_ext": ["comm/gloo", "zero/start"],
}
FRAMEWORK = {"torch", "ATen", "c10", "pybind11", "Python.h"}
INCLUDE = re.compile(r'^\s*(?:#\s*include|import)\s*["<]([^">]+)', re.MULTILINE)
TEST_FILE = re.compile(r"(test|fake|faulty)_.*|.*_test")

# The parts of the Python package. Each may import only those before it.
PACKAGE = Path("torch_ext/shardline")
ORDER = [
    *("_version", "_native", "_util", "_options", "_job", "_backend", "_aio", "_runtime"),
    *("_params", "_init", "_optim", "_compile", "_checkpoint", "_replicas", "_session"),
    # The adapters. Nothing before them can see DeepSpeed's keys, which are in _config.
    *("_config", "_plain", "_deepspeed", "_alias", "_hf", "_lightning"),
    # The public modules.
    *("aio", "ops", "utils", "zero", "hf", "lightning", "__init__"),
    *("_doctor", "_cli", "__main__"),
]


def reach(folder):
    return {folder}.union(*map(reach, BELOW[folder]))


def forbidden_includes(path, text):
    folder = str(path.parent)
    allowed = reach(folder)
    is_test = TEST_FILE.fullmatch(path.stem) or path.parent.name == "testing"
    if is_test:
        allowed |= reach("comm/testing" if "comm/collective" in allowed else "core/testing")
    ours = {name.partition("/")[0] for name in BELOW} | {"tests", "examples"}
    return [
        str(included)
        for included in map(Path, INCLUDE.findall(text))
        if (included.parts[0] in FRAMEWORK and folder != "torch_ext")
        or (
            included.parts[0] in ours
            and (
                str(included.parent) not in allowed
                or (TEST_FILE.fullmatch(included.stem) and not is_test)
            )
        )
    ]


def module_of(path):
    return ".".join(path.with_suffix("").parts[1:]).removesuffix(".__init__")


def read_package():
    return {path: path.read_text() for path in PACKAGE.rglob("*.py*") if path.suffix != ".pyc"}


def import_graph(texts):
    """Every import counts, also one inside a function or under TYPE_CHECKING."""
    modules = set(map(module_of, texts))
    graph = {}
    for path, text in texts.items():
        names = set()
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                above = path.parts[1 : -node.level] if node.level else ()
                base = ".".join([*above, *filter(None, [node.module])])
                inner = (f"{base}.{alias.name}" for alias in node.names)
                names |= {name if name in modules else base for name in inner}
        graph[module_of(path)] = names & modules
    return graph


def upward_imports(graph):
    def position(module):
        return ORDER.index([*module.split("."), "__init__"][1])

    return [
        f"{module} imports {imported}"
        for module, imports in graph.items()
        for imported in imports
        if position(imported) > position(module)
    ]


@pytest.mark.parametrize("module", ["core", "comm", "aio", "zero", "sdk", "tools/cli", "torch_ext"])
def test_cpp_includes_only_what_is_below(module):
    paths = [
        p for p in Path(module).rglob("*") if p.suffix in (".h", ".cc", ".cu", ".inc", ".proto")
    ]
    assert paths
    found = {path: forbidden_includes(path, path.read_text()) for path in paths}
    assert {path: includes for path, includes in found.items() if includes} == {}


@pytest.mark.parametrize("module", ["core", "comm", "aio", "zero"])
def test_runtime_has_no_python_and_no_public_target(module):
    assert list(Path(module).rglob("*.py")) == []
    for build in Path(module).rglob("BUILD.bazel"):
        assert not re.search("visibility:public|@python|pybind11", build.read_text()), build


def test_python_imports_only_what_comes_before():
    graph = import_graph(read_package())
    assert "shardline._native" in set().union(*graph.values())
    assert upward_imports(graph) == []


def test_python_has_no_import_cycle():
    graphlib.TopologicalSorter(import_graph(read_package())).prepare()


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("core/cpu/a.h", '#include "zero/engine.h"'),
        ("core/cpu/a.h", '#include "core/cuda/cuda_api.h"'),
        ("comm/shm/a.cc", '#include "aio/file.h"'),
        ("comm/shm/a_test.cc", '#include "aio/file.h"'),
        ("comm/shm/a.cc", '#include "comm/testing/fake_nccl.h"'),
        ("aio/a.cc", '#include "aio/fake_cufile.h"'),
        ("aio/a.proto", 'import "comm/collective/options.proto";'),
        ("zero/gradients/a.cc", '#include "zero/weights/weights.h"'),
        ("zero/weights/a.cc", '#include "zero/engine.h"'),
        ("zero/a.cc", "#include <torch/csrc/stable/tensor.h>"),
    ],
)
def test_planted_include_is_found(path, text):
    assert len(forbidden_includes(Path(path), text)) == 1


@pytest.mark.parametrize(
    "text",
    [
        "import shardline._session.b",
        "import shardline",
        "from shardline._session import b",
        "from .._session.b import Name",
        "if TYPE_CHECKING:\n    from shardline._session.b import Name",
        "def late():\n    from shardline._session.b import Name",
    ],
)
def test_planted_import_is_found(text):
    texts = {"__init__.py": "", "_params/a.py": text, "_session/b.py": ""}
    assert len(upward_imports(import_graph({PACKAGE / k: v for k, v in texts.items()}))) == 1
