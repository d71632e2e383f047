"""Another Bazel workspace builds the C++ example from this checkout, as docs/sdk.md says."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path("docs/sdk.md").resolve().parents[1]


@pytest.fixture(scope="module")
def bazel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("consumer")
    manual = Path("docs/sdk.md").read_text()
    (workspace,) = re.findall(r"```starlark\n(.*?)```", manual, re.DOTALL)
    (directory / "WORKSPACE").write_text(workspace.replace("/path/to/shardline", str(CHECKOUT)))
    (settings,) = re.findall(r"```bazelrc\n(.*?)```", manual, re.DOTALL)
    (directory / ".bazelrc").write_text(settings)
    shutil.copytree(CHECKOUT / "examples/cpp", directory / "app")
    variables = os.environ | {"HOME": os.path.expanduser(f"~{Path('/proc/self').owner()}")}
    del variables["TEST_TMPDIR"]

    def bazel(*arguments):
        command = [CHECKOUT / "tools/bazel", *arguments]
        options = {"capture_output": True, "text": True, "timeout": 3000}
        return subprocess.run(command, cwd=directory, env=variables, check=False, **options)

    yield directory, bazel
    bazel("clean", "--expunge")


def test_the_example_trains(bazel, tmp_path):
    result = bazel[1]("run", "//app:train", "--", tmp_path, "3")
    assert "step 3: loss" in result.stdout, result.stderr


@pytest.mark.parametrize("target", ["zero:zero", "core/base", "sdk:border"])
def test_other_targets_are_not_visible(bazel, target):
    directory, run = bazel
    (directory / "BUILD.bazel").write_text(f'cc_library(name="a", deps=["@shardline//{target}"])')
    assert "is not visible" in run("build", "--nobuild", "//:a").stderr
