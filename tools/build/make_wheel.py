"""Packs the Python package and its extension module into a wheel."""

import argparse
import os
import zipfile
from pathlib import Path

from wheel.wheelfile import WheelFile

WHEEL = """\
Wheel-Version: 1.0
Generator: shardline
Root-Is-Purelib: false
Tag: {tag}
"""

ENTRY_POINTS = """\
[console_scripts]
shardline = shardline._cli.main:main

[torch.distributed.backends]
shardline = shardline._backend.backend:register
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="named NAME-VERSION-TAG.whl")
    parser.add_argument("--metadata", type=Path, required=True, help="METADATA.in")
    parser.add_argument("files", nargs="+", type=Path, help="licences, and the package's files")
    args = parser.parse_args()

    os.environ["SOURCE_DATE_EPOCH"] = "315532800"  # The same bytes from every build.
    name, version, tag = args.output.stem.split("-", 2)
    with WheelFile(args.output, "w") as wheel:
        for path in sorted(args.files):
            if path.stem == "LICENSE":
                inside = f"{wheel.dist_info_path}/licenses/{path.name}"
            else:
                inside = f"{name}/{path.as_posix().rpartition(f'/{name}/')[2]}"
            entry = zipfile.ZipInfo(inside)
            entry.compress_type = zipfile.ZIP_DEFLATED
            entry.external_attr = (0o100755 if path.parent.name == "_bin" else 0o100644) << 16
            wheel.writestr(entry, path.read_bytes())
        notices = sorted(path.name for path in args.files if path.stem == "LICENSE")
        licenses = "".join(f"License-File: {notice}\n" for notice in notices)
        metadata = args.metadata.read_text().format(version=version) + licenses
        wheel.writestr(f"{wheel.dist_info_path}/METADATA", metadata)
        wheel.writestr(f"{wheel.dist_info_path}/entry_points.txt", ENTRY_POINTS)
        wheel.writestr(f"{wheel.dist_info_path}/WHEEL", WHEEL.format(tag=tag))


if __name__ == "__main__":
    main()
