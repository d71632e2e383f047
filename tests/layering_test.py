"""Dependencies point one way, and only torch_ext knows torch or Python."""

import re
from pathlib import Path

import pytest

MAY_USE = {
    "core": set(),
    "comm": {"core"},
    "aio": {"core"},
    "zero": {"core", "comm", "aio"},
    "sdk": {"core", "comm", "aio", "zero"},
    "torch_ext": {"core", "comm", "aio", "zero"},
}
PROJECT = {*MAY_USE, "tests", "examples"}
FRAMEWORK = {"torch", "ATen", "c10", "pybind11", "Python.h", "python"}

INCLUDE = re.compile(r'^\s*(?:#\s*include|import)\s*["<]([^/">]+)', re.MULTILINE)
LABEL = re.compile(r'"//(\w+)[\w/]*:|"@(python)\b|"@cc//:(pybind11)')


def violations(module, name, text):
    if name == "BUILD.bazel":
        uses = re.sub(r"visibility = \[.*?\]", "", text, flags=re.DOTALL)
        used = {"".join(groups) for groups in LABEL.findall(uses)}
    else:
        used = {"python"} if name.endswith(".py") else set(INCLUDE.findall(text))
    banned = PROJECT - MAY_USE[module] - {module}
    return sorted(used & (banned if module == "torch_ext" else banned | FRAMEWORK))


@pytest.mark.parametrize("module", MAY_USE)
def test_module(module):
    build = Path(module, "BUILD.bazel").read_text()
    assert 'package(default_visibility = ["//visibility:private"])' in build
    assert "//visibility:public" not in build or module == "sdk"
    for path in Path(module).rglob("*"):
        if path.suffix in (".h", ".cc", ".cu", ".inc", ".proto", ".py", ".bazel"):
            assert violations(module, path.name, path.read_text()) == [], path


@pytest.mark.parametrize(
    ("module", "name", "text", "found"),
    [
        ("core", "a.h", '#include "zero/engine.h"', "zero"),
        ("comm", "a.cc", '#include "aio/file.h"', "aio"),
        ("aio", "a.proto", 'import "comm/options.proto";', "comm"),
        ("zero", "a.cc", "#include <torch/csrc/stable/tensor.h>", "torch"),
        ("zero", "a.py", "", "python"),
        ("zero", "BUILD.bazel", 'deps = ["@cc//:pybind11"]', "pybind11"),
        ("comm", "BUILD.bazel", 'deps = ["//zero:layout"]', "zero"),
    ],
)
def test_planted_violation_is_found(module, name, text, found):
    assert violations(module, name, text) == [found]
