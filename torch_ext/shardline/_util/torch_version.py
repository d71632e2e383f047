"""Refuses a torch that is too old, before any other import can fail on it."""

import re

import torch

if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 10):
    raise ImportError(
        f"Shardline needs torch 2.10 or later, and this is {torch.__version__}. "
        'Run: pip install --upgrade "torch>=2.10"'
    )
