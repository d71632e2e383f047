"""The PEP 517 back end: `pip install .` builds the wheel through Bazel.

As a program, it builds the release into dist/: the source archive, and from that archive the wheel
for each Python and the SDK.
"""

import fnmatch
import gzip
import io
import os
import platform
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parents[2]
_VERSION = runpy.run_path(str(_ROOT / "tools/build/version.bzl"))["VERSION"]
_NAME = f"shardline-{_VERSION}"
_PYTHONS = ("3.11", "3.12", "3.13")
_TIMEOUT_S = 4 * 3600

# What the source archive has, as patterns of the root's entries. It needs no git, and whatever else
# a user keeps in the checkout, such as data or a virtual environment, stays out.
_SOURCES = """
    .bazelignore .bazelrc .bazelversion .ci .clang-format .clang-tidy .gitignore *.md BUILD.bazel
    LICENSE WORKSPACE pyproject.toml aio comm core docs examples sdk tests third_party tools
    torch_ext zero
"""

# The variables that reach Bazel and its fetches, in either case: where the user's files are, and
# how the user reaches the network. Installers keep their own state in the environment too, under
# names that change between releases, so this lists what stays rather than what goes.
_USER_VARIABLES = """
    HOME USER LOGNAME LANG LC_* TERM TMPDIR XDG_* LD_LIBRARY_PATH SHARDLINE_CACHE
    SHARDLINE_DEBIAN_MIRROR
    *_PROXY *_CA_BUNDLE SSL_CERT_* NETRC CONDA_* MAMBA_*
    PIP_CONFIG_FILE PIP_*INDEX_URL PIP_NO_INDEX PIP_FIND_LINKS PIP_TRUSTED_HOST PIP_*CERT
    PIP_*TIMEOUT PIP_*RETRIES PIP_KEYRING_PROVIDER
"""


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


def _check(config_settings: dict[str, Any] | None) -> str:
    """Returns the interpreter's version."""
    if config_settings:
        raise SystemExit(f"shardline: the build has no setting {next(iter(config_settings))!r}")
    version = sysconfig.get_python_version()
    found = (platform.python_implementation(), platform.system(), platform.machine())
    if found != ("CPython", "Linux", "x86_64") or version not in _PYTHONS or sys.abiflags:
        raise SystemExit(
            f"shardline: it needs CPython {_PYTHONS[0]} to {_PYTHONS[-1]}, with the GIL, on "
            f"x86-64 Linux. This is {found[0]} {version}{getattr(sys, 'abiflags', '')} on "
            f"{found[2]} {found[1]}"
        )
    return version


def _is_build_environment(entry: str) -> bool:
    """pip and build make theirs in the temporary directory, and uv in its cache, which it tags."""
    directory = Path(entry).resolve()
    return directory.is_relative_to(Path(tempfile.gettempdir()).resolve()) or any(
        os.path.exists(parent / "CACHEDIR.TAG") for parent in directory.parents
    )


def _user_environment() -> dict[str, str]:
    """The environment without the installer's state."""
    path = [entry for entry in os.get_exec_path() if not _is_build_environment(entry)]
    kept = {key: os.environ[key] for key in os.environ if _matches(key.upper(), _USER_VARIABLES)}
    return kept | {"PATH": os.pathsep.join(path)}


def _wheel(python: str) -> str:
    """The label of the wheel's file."""
    tag = "cp" + python.replace(".", "")
    return f"//torch_ext:{_NAME}-{tag}-{tag}-manylinux_2_28_x86_64.whl"


def _build(root: Path, files: list[str], directory: Path) -> None:
    """Builds the files with these labels from the sources in `root`, into `directory`.

    The sources are often an installer's temporary copy, so Bazel starts no server, writes nothing
    beside them, and has an output base for this build alone. Its disk cache keeps what it compiled.
    """
    variables = _user_environment()
    # An archive may have lost the scripts' executable bits.
    command = ["bash", "third_party/conda.sh", "install", "third_party/locks/bazel.lock"]
    options: dict[str, Any] = {"cwd": root, "env": variables, "timeout": _TIMEOUT_S, "text": True}
    try:
        cache = Path(subprocess.check_output(command, **options).strip()).parent
        # Not in the temporary directory, which may be small or forbid running programs.
        with tempfile.TemporaryDirectory(prefix="output-", dir=cache) as base:
            command = ["bash", "tools/bazel", "--batch", f"--output_base={base}", "build"]
            subprocess.check_call([*command, f"--symlink_prefix={base}/link-", *files], **options)
            for label in files:
                package, _, name = label.removeprefix("//").partition(":")
                shutil.copyfile(Path(base, "link-bin", package, name), directory / name)
    except subprocess.CalledProcessError:
        raise SystemExit("shardline: the build has failed. The reason is above") from None


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    label = _wheel(_check(config_settings))
    _build(_ROOT, [label], Path(wheel_directory))
    return label.partition(":")[2]


def build_sdist(sdist_directory: str, config_settings: dict[str, Any] | None = None) -> str:
    """The same sources give the same bytes."""
    _check(config_settings)

    def normalize(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if _matches(Path(entry.name).name, "__pycache__ .*_cache"):
            return None
        entry.mode = 0o755 if entry.mode & 0o100 else 0o644
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        entry.mtime = 315532800  # 1980, the earliest time that a zip file can have.
        return entry

    # Installers take the requirements from here without building, so they must be the wheel's.
    metadata = (_ROOT / "tools/build/METADATA.in").read_text().format(version=_VERSION)
    contents = f"{metadata}Dynamic: License-File\n".encode()
    information = tarfile.TarInfo(f"{_NAME}/PKG-INFO")
    information.size = len(contents)
    with (
        gzip.GzipFile(Path(sdist_directory, f"{_NAME}.tar.gz"), "wb", mtime=0) as stream,
        tarfile.open(fileobj=stream, mode="w", dereference=True) as archive,
    ):
        archive.addfile(information, io.BytesIO(contents))
        for path in sorted(_ROOT.iterdir()):
            if _matches(path.name, _SOURCES):
                archive.add(path, f"{_NAME}/{path.name}", filter=normalize)
    return f"{_NAME}.tar.gz"


def main() -> None:
    dist = _ROOT / "dist"
    dist.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        # Building from the archive shows that it is complete.
        shutil.unpack_archive(dist / build_sdist(str(dist)), scratch, filter="data")
        files = [*map(_wheel, _PYTHONS), f"//:shardline-sdk-{_VERSION}.tar.gz"]
        _build(Path(scratch, _NAME), files, dist)
    print(*sorted(dist.iterdir()), sep="\n")


if __name__ == "__main__":
    main()
