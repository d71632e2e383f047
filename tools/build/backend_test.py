"""The back end under the pinned pip and the real Bazel, with a local index and no compiler run.

The checkout is a copy of the files that fetch, with no .git and no executable bit. Its "wheel" is
a ready one, whose rule needs a file from abseil's repository and one from Protobuf's.
"""

import functools
import hashlib
import http.server
import os
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest
from wheel.wheelfile import WheelFile

CHECKOUT = Path("tools/build/backend.py").resolve().parents[2]
CC_PREFIX = Path(os.environ["CC_PREFIX"])
NAME = "shardline-" + runpy.run_path(CHECKOUT / "tools/build/version.bzl")["VERSION"]
WHEEL = f"{NAME}-cp312-cp312-manylinux_2_28_x86_64.whl"
RULES = (CHECKOUT / "third_party/repositories.bzl").read_text()
(STEM,) = re.findall(r'archive = "(grpcio.+).tar.gz"', RULES)
ARCHIVE = f"{STEM}.tar.gz"
GLOO = "/debian/pool/main/g/gloo/" + re.findall(r'archive = "(gloo.+)"', RULES)[0]

BUILD = f"""
genrule(
    name = "wheel",
    srcs = ["ready.zip", "@abseil//:marker", "@protobuf//:marker", "@gloo//:marker"],
    outs = ["{WHEEL}"],
    cmd = "cp $(location ready.zip) $@",
)
"""


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def run(*command, **variables):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 280}
    return subprocess.run(command, env=variables, check=False, **options)


@pytest.fixture
def index(tmp_path):
    """A server with `url`, the `requests` that it has had, and its two archives' hashes."""
    write(tmp_path / STEM / "setup.py", f"open('{tmp_path}/ran', 'w')")
    for directory in ("abseil-cpp", "protobuf"):
        write(tmp_path / STEM / "third_party" / directory / "marker", directory)
    page = tmp_path / "index/grpcio-tools/index.html"
    write(page, f'<a href="{ARCHIVE}">{ARCHIVE}</a>')
    archive = Path(shutil.make_archive(page.parent / STEM, "gztar", tmp_path, STEM))
    write(tmp_path / "gloo/marker", "gloo")
    write(tmp_path / "gloo/gloo/transport/tcp/pair.cc", "")
    stem = tmp_path / f"index{GLOO}".removesuffix(".tar.xz")
    gloo = Path(shutil.make_archive(stem, "xztar", tmp_path / "gloo"))

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.requests.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path / "index")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        server.sha256 = hashlib.sha256(archive.read_bytes()).hexdigest()
        server.gloo_sha256 = hashlib.sha256(gloo.read_bytes()).hexdigest()
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture
def checkout(tmp_path, index):
    root = tmp_path / "checkout"
    for name in ("third_party", "tools/build"):
        shutil.copytree(CHECKOUT / name, root / name, copy_function=shutil.copyfile)
    for name in (".bazelignore", ".bazelrc", "WORKSPACE", "pyproject.toml", "tools/bazel"):
        shutil.copyfile(CHECKOUT / name, root / name)
    rules = re.sub(r'sha256 = "\w+"', f'sha256 = "{index.sha256}"', RULES)
    rules = re.sub(
        rf"(?s)(debian_pool = \"g/gloo.*?){index.sha256}", rf"\g<1>{index.gloo_sha256}", rules
    )
    write(root / "third_party/repositories.bzl", rules)
    for name in ("abseil", "protobuf", "gloo"):
        write(root / f"third_party/{name}.BUILD", 'exports_files(["marker"])')
    write(root / "torch_ext/BUILD.bazel", BUILD)
    with WheelFile(tmp_path / WHEEL, "w") as wheel:
        metadata = f"Metadata-Version: 2.4\nName: shardline\nVersion: {NAME.partition('-')[2]}\n"
        wheel.writestr(f"{wheel.dist_info_path}/METADATA", metadata)
        wheel.writestr(f"{wheel.dist_info_path}/WHEEL", "Wheel-Version: 1.0\n")
    (tmp_path / WHEEL).rename(root / "torch_ext/ready.zip")
    return root


def backend_of(root):
    return runpy.run_path(root / "tools/build/backend.py")


def test_pip_installs_through_the_users_index_and_leaves_nothing(checkout, index, tmp_path):
    # The new cache borrows Bazel and the compiler. It must need no other environment.
    cache = tmp_path / "cache"
    cache.mkdir()
    install = ["bash", "third_party/conda.sh", "install", "third_party/locks/bazel.lock"]
    variables = os.environ | {"SHARDLINE_CACHE": str(CC_PREFIX.parent)}
    bazel = subprocess.check_output(install, cwd=CHECKOUT, env=variables, text=True, timeout=280)
    for prefix in (Path(bazel.strip()), CC_PREFIX):
        (cache / prefix.name).symlink_to(prefix)
    write(tmp_path / "bin/micromamba", "#!/bin/sh\nexit 1", 0o755)
    # The fetches run `find`, so this one sees their variables.
    spy = f'#!/bin/sh\nenv >"{tmp_path}/seen.$$"\nexec {shutil.which("find")} "$@"'
    write(tmp_path / "bin/find", spy, 0o755)
    (tmp_path / "tmp").mkdir()
    sources = set(checkout.iterdir())

    result = run(
        *(sys.executable, "-m", "pip", "install", "--target", tmp_path / "site", checkout),
        HOME=tmp_path,
        PATH=f"{tmp_path}/bin:{os.environ['PATH']}",
        PIP_DISABLE_PIP_VERSION_CHECK="1",
        PIP_INDEX_URL=index.url,
        SHARDLINE_CACHE=cache,
        SHARDLINE_DEBIAN_MIRROR=f"{index.url}/debian",
        TMPDIR=tmp_path / "tmp",
    )
    assert result.returncode == 0, result.stdout
    assert (tmp_path / f"site/{NAME}.dist-info").exists()
    assert sorted(index.requests) == [GLOO, "/grpcio-tools/", f"/grpcio-tools/{ARCHIVE}"]
    assert not (tmp_path / "ran").exists()
    seen = "".join(path.read_text() for path in tmp_path.glob("seen.*"))
    assert f"PIP_INDEX_URL={index.url}" in seen
    assert not re.findall(r".*(?:PYPROJECT|PYTHON|TRACKER|pip-build).*", seen)
    assert set(checkout.iterdir()) == sources
    assert not list(cache.glob("output-*"))


def test_build_environments_and_unknown_variables_are_hidden(monkeypatch, tmp_path):
    write(tmp_path / "uv/CACHEDIR.TAG", "")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    users = {"https_proxy": "p", "PIP_CERT": "c", "PIP_INDEX_URL": "i", "SSL_CERT_FILE": "f"}
    private = {"VIRTUAL_ENV": "v", "UV_INTERNAL": "u", "PIP_CONSTRAINT": "c", "_NEW_STATE": "n"}
    path = f"{tmp_path}/uv/builds-v0/.tmp1/bin:{tmp_path}/tmp/build-env-1/bin:/usr/bin"
    monkeypatch.setattr("os.environ", users | private | {"PATH": path})
    assert backend_of(CHECKOUT)["_user_environment"]() == users | {"PATH": "/usr/bin"}


def test_an_archive_is_kept_only_if_it_has_the_hash(index, tmp_path):
    def fetch(name, sha256, **variables):
        script = CHECKOUT / "third_party/fetch_sdist.py"
        command = [CC_PREFIX / "bin/python", "-I", script, name, sha256, tmp_path]
        return run(*command, PIP_CONFIG_FILE=os.devnull, PIP_INDEX_URL=index.url, **variables)

    assert f"has SHA-256 {index.sha256}, not 1234" in fetch(ARCHIVE, "1234").stdout
    assert "pip finds no grpcio_tools-0.tar.gz" in fetch("grpcio_tools-0.tar.gz", "1234").stdout
    assert not list(tmp_path.glob("sdist-*/**/*.tar.gz"))
    folder = tmp_path / "index/grpcio-tools"
    kept = fetch(ARCHIVE, index.sha256, PIP_NO_INDEX="1", PIP_FIND_LINKS=folder).stdout.strip()
    assert Path(kept).read_bytes() == (folder / ARCHIVE).read_bytes()


def test_source_archive_needs_no_git_and_rebuilds_itself(checkout, tmp_path):
    for stray in ("book.txt", "venv/pyvenv.cfg", "torch_ext/__pycache__/a.pyc"):
        write(checkout / stray, "")
    first = tmp_path / backend_of(checkout)["build_sdist"](tmp_path)
    with tarfile.open(first) as archive:
        assert not re.findall(r"book\.txt|venv|pycache", " ".join(archive.getnames()))
        archive.extractall(tmp_path / "again", filter="data")
    unpacked = tmp_path / "again" / NAME
    assert (unpacked / "torch_ext/BUILD.bazel").read_text() == BUILD
    # uv trusts this file, and would install the wheel without what it leaves out.
    assert "Requires-Dist: torch" in (unpacked / "PKG-INFO").read_text()
    second = unpacked.parent / backend_of(unpacked)["build_sdist"](unpacked.parent)
    assert second.read_bytes() == first.read_bytes()


def test_what_it_cannot_build_is_refused(monkeypatch, tmp_path):
    build_wheel = backend_of(CHECKOUT)["build_wheel"]
    with pytest.raises(SystemExit, match="no setting 'fast'"):
        build_wheel(tmp_path, {"fast": "yes"})
    monkeypatch.setattr("sysconfig.get_python_version", lambda: "3.10")
    with pytest.raises(SystemExit, match=r"needs CPython 3\.11 to 3\.13.*This is CPython 3\.10"):
        build_wheel(tmp_path)
