"""Packs the headers, libraries and package files of the C++ SDK."""

import argparse
import gzip
import io
import tarfile
from pathlib import Path

_DIRECTORIES = {
    ".h": "include/shardline",
    ".so": "lib",
    ".cmake": "lib/cmake/shardline",
    ".pc": "lib/pkgconfig",
}


def _directory_of(path: Path) -> str:
    if path.name.startswith("LICENSE"):
        return "share/licenses"
    if "examples" in path.parts:
        return "share/example"
    return _DIRECTORIES.get(path.suffix, "bin")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="named NAME-VERSION.tar.gz")
    parser.add_argument("files", nargs="+", type=Path)
    args = parser.parse_args()

    top = args.output.name.removesuffix(".tar.gz")
    with (
        gzip.GzipFile(args.output, "wb", mtime=0) as stream,
        tarfile.open(fileobj=stream, mode="w") as archive,
    ):
        for path in sorted(args.files):
            data, directory = path.read_bytes(), _directory_of(path)
            if path.suffix in (".cmake", ".pc"):
                data = data.replace(b"@VERSION@", top.rpartition("-")[2].encode())
            entry = tarfile.TarInfo(f"{top}/{directory}/{path.name}")
            entry.size, entry.mode = len(data), 0o755 if directory in ("bin", "lib") else 0o644
            archive.addfile(entry, io.BytesIO(data))


if __name__ == "__main__":
    main()
