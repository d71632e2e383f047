"""Runs a script of a Bazel test in another environment, with the wheel for that one's Python.

Usage: other_python.py PYTHON WHEEL SCRIPT ARGUMENTS...
"""

import os
import sys
import zipfile


def main() -> None:
    python, wheel, *arguments = sys.argv[1:]
    site = os.path.join(os.environ["TEST_TMPDIR"], "site")
    zipfile.ZipFile(wheel).extractall(site)
    os.environ["PYTHONPATH"] = site + os.pathsep + os.environ["PYTHONPATH"]
    python = os.path.realpath(python)
    os.execv(python, [python, *arguments])


if __name__ == "__main__":
    main()
