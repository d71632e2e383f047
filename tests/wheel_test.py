"""The wheel works outside the checkout, under torchrun."""

import json
import re
import struct
import zipfile
from pathlib import Path

import pytest
import torch
from installed import WHEEL, Installed, plain_finetune
from transformers import AutoModelForCausalLM


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installed(tmp_path_factory.mktemp("user"))


def test_version_and_location(installed):
    code = "import shardline; print(shardline.__version__, shardline.__file__)"
    version, path = installed.python("-c", code).split()
    assert WHEEL.name.startswith(f"shardline-{version}-")
    assert path.startswith(str(installed.directory / "venv"))


def dynamic_strings(elf):
    """The names that the loader sees, without those that the code opens at run time."""
    start, size, count = struct.unpack_from("<Q10xHH", elf, 0x28)
    sections = [struct.unpack_from("<4xI16xQQI", elf, start + i * size) for i in range(count)]
    _, offset, length, _ = sections[next(link for kind, *_, link in sections if kind == 6)]
    return elf[offset : offset + length]


@pytest.mark.parametrize("name", ["_native.so", "_bin/shardline"])
def test_binaries_need_only_an_old_glibc_and_export_no_dependency(name):
    binary = zipfile.ZipFile(WHEEL).read(f"shardline/{name}")
    assert max(map(int, re.findall(rb"GLIBC_2\.(\d+)", binary))) <= 28
    linked = dynamic_strings(binary)
    assert b"libc.so.6" in linked
    assert not re.findall(rb"absl|protobuf", linked.lower())
    assert not re.findall(rb"lib(?:stdc\+\+|absl\w*|protobuf|hwy|torch\w*|cudart)\.so", linked)


def test_wheel_needs_no_liburing_and_has_its_notice():
    wheel = zipfile.ZipFile(WHEEL)
    assert b"liburing.so" not in wheel.read("shardline/_native.so")
    (notice,) = (name for name in wheel.namelist() if name.endswith("licenses/LICENSE.liburing"))
    assert b"Jens Axboe" in wheel.read(notice)


def test_wheel_is_small_typed_and_has_its_notices():
    names = [Path(name).name for name in zipfile.ZipFile(WHEEL).namelist()]
    notices = ["LICENSE", *(f"LICENSE.{n}" for n in ("libabseil", "libprotobuf", "pybind11"))]
    assert {"py.typed", "_native.pyi", *notices} <= set(names)
    assert WHEEL.stat().st_size < 30 * 2**20


def test_the_command_has_the_native_program(installed):
    assert json.loads(installed.python("-m", "shardline", "doctor", "--json"))["disk"]["ok"]


def test_as_deepspeed_has_the_launcher_and_the_alias(installed):
    code = "import importlib.metadata as m; print(m.metadata('deepspeed')['Summary'])"
    (installed.directory / "summary.py").write_text(code)
    command = ["as-deepspeed", "deepspeed", "--num_gpus=1", "summary.py"]
    assert installed.python("-m", "shardline", *command).startswith("Shardline")


QUIET_IMPORT = """
import os, sys, torch
def audit(event, arguments):
    assert event not in ("os.mkdir", "subprocess.Popen", "socket.bind"), (event, arguments)
    assert event != "open" or not arguments[2] & (os.O_WRONLY | os.O_RDWR), arguments
threads = os.listdir("/proc/self/task")
sys.addaudithook(audit)
import shardline
assert os.listdir("/proc/self/task") == threads
print([name for name in ("torch._dynamo", "transformers", "sympy") if name in sys.modules])
"""


def test_importing_starts_no_thread_writes_no_file_and_loads_nothing_slow(installed):
    assert installed.python("-B", "-c", QUIET_IMPORT) == "[]\n"


def test_an_older_torch_is_refused(installed, tmp_path):
    (tmp_path / "torch.py").write_text('__version__ = "2.9.1+cu128"')
    with pytest.raises(AssertionError, match=r"needs torch 2\.10 or later, and this is 2\.9\.1"):
        installed.python("-c", f"import sys; sys.path.insert(0, '{tmp_path}'); import shardline")


def test_wheel_has_the_kernels_and_no_test_double():
    wheel = zipfile.ZipFile(WHEEL)
    binary = wheel.read("shardline/_native.so")
    # An ELF header has the machine at byte 18, which is 190 for CUDA, and the GPU's kind at 48.
    kinds = re.findall(rb"(?s)\x7fELF.{14}\xbe\x00.{28}(.)", binary)
    assert sorted(map(ord, kinds)) == [80, 90]
    assert b".target sm_90" in binary and b".entry ShardlineUpdateTile" in binary  # PTX.
    for name in wheel.namelist():
        assert not re.search(rb"FakeGpu|RaceDetector|[sS]imulated", wheel.read(name)), name


# The example, whose rank 1 is killed in the sixth step of its first try.
KILLED = """
import os, finetune
batch_of = finetune.batch_of
def fatal(rows, number, size):
    if number == 11 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        open("killed", "w").close()
        os.kill(os.getpid(), 9)
    assert number >= 8 or not os.path.exists("killed")
    return batch_of(rows, number, size)
finetune.batch_of = fatal
finetune.main()
"""


def test_example_survives_a_killed_rank_matches_plain_pytorch_and_saves_its_model(installed):
    arguments = ["--steps", 8, "--length", 32]
    expected, model = plain_finetune(2, *arguments)
    (installed.directory / "killed.py").write_text(KILLED)
    arguments += ["--output", "trained", "--checkpoints", "run", "--save-every", 4]
    losses = installed.finetune(2, *arguments, script=("--max-restarts=1", "killed.py"))
    assert (installed.directory / "killed").exists()
    assert losses == pytest.approx(expected, rel=1e-4)
    assert losses[-1] < losses[0] - 1

    saved = AutoModelForCausalLM.from_pretrained(installed.directory / "trained")
    tokens = torch.arange(32)[None]
    torch.testing.assert_close(saved(tokens).logits, model(tokens).logits, atol=1e-3, rtol=0)
