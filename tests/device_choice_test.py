"""Which device a rank trains on, and what it hears where there is no GPU."""

import types
from unittest import mock

import pytest
import torch
from parity import mlp
from ranks import Setup, on_ranks

import shardline
from shardline import _native
from shardline._config.config import Config
from shardline._job import gpu
from shardline.utils import logger

VISIBLE = "CUDA_VISIBLE_DEVICES"

no_gpu = pytest.mark.skipif(
    not _native.check_gpu(gpu.Gpu.driver, 0) and torch.version.cuda is not None,
    reason="this machine has a GPU",
)


def choose(
    monkeypatch,
    *,
    cards=4,
    current=0,
    on=None,
    ranks=2,
    variables=None,
    files="/absent",
    **settings,
):
    """The index that is chosen on a machine that torch describes so, or None for the CPU."""
    for name in ("LOCAL_RANK", "DS_ACCELERATOR", VISIBLE):
        monkeypatch.delenv(name, raising=False)
    for name, value in (variables or {}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cards > 0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: ranks)
    monkeypatch.setattr(gpu, "Gpu", mock.Mock(side_effect=lambda index, reason: index))
    monkeypatch.setattr(gpu, "_GPU_FILES", f"{files}/nvidia*")
    weight = types.SimpleNamespace(is_cuda=on is not None, device=torch.device("cuda", on or 0))
    model = types.SimpleNamespace(named_parameters=lambda: [("w", weight)], named_buffers=list)
    config = Config({"train_micro_batch_size_per_gpu": 1, "shardline": settings}, ranks)
    return gpu.choose_gpu(model, config.options)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"cards": 0}, None),
        ({"variables": {"DS_ACCELERATOR": "cpu"}}, None),
        ({"transport": "gloo"}, None),
        ({"share_memory": True}, None),
        ({"share_memory": False, "ranks": 1}, 0),
        ({"variables": {"LOCAL_RANK": "2"}}, 2),
        ({"variables": {"LOCAL_RANK": "2"}, "on": 0}, 2),
        ({"variables": {"LOCAL_RANK": "2"}, "cards": 1}, 0),
        ({"variables": {"LOCAL_RANK": "2"}, "current": 3}, 3),
        ({"variables": {"LOCAL_RANK": "0"}, "on": 1, "ranks": 1}, 1),
    ],
    ids=str,
)
def test_choice(monkeypatch, given, expected):
    assert choose(monkeypatch, **given) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"transport": "shm", "on": 1}, "is 'shm', which needs the CPU, but 'w' is on cuda:1"),
        ({"transport": "nccl", "variables": {"DS_ACCELERATOR": "cpu"}}, "is 'cpu', which needs"),
        ({"transport": "nccl", "share_memory": True}, "needs the shm transport"),
        ({"variables": {"DS_ACCELERATOR": "xpu"}}, "only 'cpu' and 'cuda'"),
    ],
    ids=str,
)
def test_contradictions_are_refused(monkeypatch, given, message):
    with pytest.raises(ValueError, match=message):
        choose(monkeypatch, **given)


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ("rocm", "is built for ROCm, but Shardline supports only NVIDIA's"),
        ("xpu", "an accelerator of type 'xpu'"),
        ("unusable", "has an NVIDIA GPU, but torch's CUDA 12.8 does not start on this driver"),
    ],
)
def test_the_cpu_never_stands_in_for_an_accelerator(monkeypatch, tmp_path, machine, message):
    if machine == "rocm":
        monkeypatch.setattr(torch.version, "hip", "6.4")
    elif machine == "xpu":
        monkeypatch.setattr(
            torch.accelerator, "current_accelerator", lambda **_: torch.device("xpu")
        )
    else:
        (tmp_path / "nvidia0").touch()
        monkeypatch.setattr(_native, "check_gpu", lambda *_: "")
        assert choose(monkeypatch, cards=0, files=tmp_path, variables={VISIBLE: ""}) is None
    here = {"cards": 0, "files": tmp_path}
    with pytest.raises(ValueError, match=f"{message}.*set DS_ACCELERATOR=cpu"):
        choose(monkeypatch, **here)
    assert choose(monkeypatch, **here, variables={"DS_ACCELERATOR": "cpu"}) is None
    assert choose(monkeypatch, **here, transport="gloo") is None


@no_gpu
def test_asking_for_a_gpu_says_what_is_missing(monkeypatch, caplog):
    missing = r"which needs a GPU, but .*(driver is not installed|built without CUDA|no GPU 0)"
    with pytest.raises(ValueError, match=missing):
        shardline.init_distributed("nccl")

    @on_ranks(2)
    def _(rank):
        config = Setup(3, 2, "gpu").config()
        with pytest.raises(ValueError, match="'nccl', " + missing):
            shardline.initialize(model=mlp(), config=config)

        logger.addHandler(caplog.handler)
        config |= {"shardline": {}, "compile": {"symmetric_memory": True}}
        assert shardline.initialize(model=mlp(), config=config)[0].device.type == "cpu"
        assert ("has no effect: it is for GPUs" in caplog.text) == (rank == 0)

        monkeypatch.setenv("DS_ACCELERATOR", "cuda")
        with pytest.raises(ValueError, match="DS_ACCELERATOR is 'cuda', " + missing):
            shardline.initialize(model=mlp(), config=config)
