"""Runs pytest as a Bazel test: results go to Bazel's XML file, and `--test_filter` is `-k`."""

import os
import sys

import pytest


def main() -> int:
    scratch = os.environ["TEST_TMPDIR"]
    os.environ["HOME"] = scratch
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(scratch, "inductor")
    flags = ["-ra", "-p", "no:cacheprovider", "--import-mode=importlib", "--rootdir=."]
    flags += [f"--basetemp={scratch}/pytest", f"--junitxml={os.environ['XML_OUTPUT_FILE']}"]
    if only := os.environ.get("TESTBRIDGE_TEST_ONLY"):
        flags += ["-k", only]
    return pytest.main([*flags, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
