"""The SDK's archive, as its users build against it: outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from ranks import Setup, on_ranks
from torch import nn

import shardline
from shardline.utils import safe_get_full_optimizer_state
from shardline.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as weights_in

CC, TOOLS = Path(os.environ["CC_PREFIX"]), Path(os.environ["CONSUMER_PREFIX"])
PINNED = CC / "bin/x86_64-conda-linux-gnu-g++"
VARIABLES = {"PATH": f"{TOOLS}/bin:/usr/bin:/bin", "UCX_TLS": "self,tcp", "UCX_NET_DEVICES": "lo"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
TORCHRUN += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
MPIRUN = [TOOLS / "bin/mpirun", "-launcher", "fork", "-hosts", "127.0.0.1", "-n", 2]


def run(*command, code=0, **variables):
    result = subprocess.run(
        list(map(str, command)),
        env=VARIABLES | variables,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == code, result.stdout + result.stderr
    return result.stderr if code else result.stdout


def losses(*command):
    return [float(loss) for loss in re.findall(r"loss (\S+)", run(*command))]


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sdk")
    with tarfile.open(next(Path().glob("shardline-sdk-*.tar.gz"))) as archive:
        archive.extractall(directory, filter="data")
    return next(directory.iterdir())


def build(sdk, directory, compiler, *flags):
    flags = [f"-DCMAKE_PREFIX_PATH={sdk}", f"-DCMAKE_CXX_COMPILER={compiler}", *flags]
    run("cmake", "-GNinja", "-S", sdk / "share/example", "-B", directory, *flags)
    run("cmake", "--build", directory)
    return directory


@pytest.fixture(scope="module")
def built(sdk, tmp_path_factory):
    runtime = f"-DCMAKE_EXE_LINKER_FLAGS=-Wl,-rpath,{TOOLS}/lib"
    return build(sdk, tmp_path_factory.mktemp("build"), PINNED, runtime)


@pytest.fixture(scope="module")
def alone(built, tmp_path_factory):
    directory = tmp_path_factory.mktemp("alone")
    curve = losses(built / "train", directory)
    assert len(curve) == 40 and curve[-1] < curve[0] / 10
    return directory, pytest.approx(curve, abs=2e-5)


@pytest.mark.parametrize("launcher", [TORCHRUN, MPIRUN], ids=["torchrun", "mpirun"])
def test_two_ranks_match_one_and_one_resumes_them(built, alone, launcher, tmp_path):
    first = losses(*launcher, built / "train", tmp_path, 25)
    assert len(list(tmp_path.glob("global_step25/shard*"))) == 2
    assert first + losses(built / "train", tmp_path) == alone[1]
    torch.testing.assert_close(weights_in(tmp_path), weights_in(alone[0]), atol=1e-4, rtol=0)
    assert sorted(os.listdir(tmp_path)) == ["global_step25", "global_step40", "latest"]


@pytest.mark.parametrize("program", ["train_mpi", "train"], ids=["mpi", "file store"])
def test_two_hosts(built, alone, program, tmp_path):
    if subprocess.run(["unshare", "-Uru", "true"], check=False, timeout=60).returncode != 0:
        pytest.skip("this user may not give a process a host name of its own")
    rename = "import os, socket, sys; socket.sethostname('host' + os.environ['PMI_RANK']); "
    hide = "del os.environ['MPI_LOCALNRANKS']; " * (program == "train")
    apart = ["unshare", "-Uru", sys.executable, "-c"]
    apart.append(f"{rename}{hide}os.execv(sys.argv[1], sys.argv[1:])")
    over_tcp = ["-genv", "MPIR_CVAR_NOLOCAL", 1]
    assert losses(*MPIRUN, *over_tcp, *apart, built / program, tmp_path) == alone[1]
    assert (tmp_path / "store").exists() == (program == "train")


def test_python_goes_on_from_its_checkpoint(alone, sdk):
    assert "is whole" in run(sdk / "bin/shardline", "checkpoint", "verify", alone[0])

    @on_ranks(2)
    def _(rank):
        model = nn.Sequential(nn.Linear(8, 256, False), nn.Tanh(), nn.Linear(256, 1, False))
        config = Setup(2, 2, "shared").config()
        engine = shardline.initialize(model=model, optimizer=torch.optim.AdamW, config=config)[0]
        engine.load_checkpoint(alone[0])
        assert engine.global_steps == safe_get_full_optimizer_state(model[0].weight, "step") == 40
        inputs = torch.rand(99, 8) * 2 - 1
        targets = (2 * inputs[:, :1]).sin() + inputs[:, 1:2]
        assert nn.functional.mse_loss(engine(inputs), targets) < 0.1


def test_the_hosts_own_compiler(sdk, alone, tmp_path):
    if not (compiler := shutil.which("c++", path="/usr/local/bin:/usr/bin")):
        pytest.skip("this host has no C++ compiler")
    directory = build(sdk, tmp_path / "build", compiler, "-DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON")
    assert losses(*MPIRUN, directory / "train", tmp_path / "run") == alone[1]


def test_pkg_config_and_the_manuals_sample(sdk, tmp_path):
    (sample,) = re.findall(r"```cpp\n(.*?)```", Path("docs/sdk.md").read_text(), re.DOTALL)
    (tmp_path / "sum.cc").write_text(sample)
    found = {"PKG_CONFIG_PATH": f"{sdk}/lib/pkgconfig"}
    flags = run("pkg-config", "--cflags", "--libs", "shardline", **found).split()
    flags.append(f"-Wl,-rpath,{CC}/lib")
    run(PINNED, "-std=c++20", "-Wall", "-Werror", tmp_path / "sum.cc", *flags, "-o", tmp_path / "a")
    assert run(*MPIRUN, tmp_path / "a").split() == ["3", "3"]
    assert "WORLD_SIZE" in run(tmp_path / "a", code=1, RANK="1")


def test_a_service_with_its_own_abseil_and_protobuf(sdk, tmp_path):
    found = {"PKG_CONFIG_PATH": f"{CC}/lib/pkgconfig"}
    flags = run("pkg-config", "--cflags", "--libs", "protobuf", **found).split()
    flags += [f"-I{sdk}/include", f"-L{sdk}/lib", "-lshardline_comm", "-lshardline_aio"]
    # ASan refuses memory that one allocator gives and another takes back.
    flags += [f"-Wl,-rpath,{sdk}/lib:{CC}/lib", "-fsanitize=address", "-DNDEBUG"]
    run(PINNED, "-std=c++20", "tests/embedding/service.cc", *flags, "-o", tmp_path / "service")
    said = run(tmp_path / "service", tmp_path / "file", ASAN_OPTIONS="detect_leaks=0")
    assert said == "sum 2; ABORTED: the store is down; 0 new handlers; own pool\n"


@pytest.mark.parametrize("part", ["comm", "aio", "zero"])
def test_a_library_exports_only_the_sdk(sdk, part):
    nm, library = CC / "bin/x86_64-conda-linux-gnu-nm", sdk / f"lib/libshardline_{part}.so"
    names = run(nm, "-DCj", "--defined-only", library).splitlines()
    assert names and all(name.startswith("shardline::sdk::") for name in names)
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", run(nm, "-D", library)))) <= 28
    assert "GLIBCXX" not in run(nm, "-D", library)
