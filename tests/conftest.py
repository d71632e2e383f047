"""On GPUs, leaves out the cases that are about a CPU path."""

import os


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: not for GPUs")
    if os.environ.get("SHARDLINE_TEST_GPU"):
        config.option.markexpr = "not cpu_only"
