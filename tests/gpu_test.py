"""What training on a GPU adds. It runs on simulated GPUs, and on real ones in tools/gpu_check."""

import gpus
import pytest
import torch
from parity import ADAMW, SGD, Pair, mlp, randn, regression
from ranks import Setup, on_ranks, setups

import shardline
from shardline._job import gpu
from shardline.utils import logger


@setups(stages=[1, 3], ranks=[2], tiers=False)
def test_a_step_makes_the_host_wait_once(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(gradient_clipping=0.1, bf16={"enabled": True}), mlp, ADAMW)
        pair.train()
        inputs = randn(rank, 4, 13).bfloat16()
        if gpus.MODE == "real":
            torch.cuda.set_sync_debug_mode("error")  # For waits of torch's making.
        before = gpus.MODE == "simulated" and gpus.simulator().SimulatedHostWaits()
        pair.engine.backward(pair.engine(inputs).float().square().mean())
        pair.engine.step()
        if gpus.MODE == "simulated":
            assert gpus.simulator().SimulatedHostWaits() == before + 1
            assert gpus.simulator().SimulatedCalls(b"ncclSend") > 0


@pytest.mark.parametrize("stage", [2, 3])
def test_symmetric_memory_trains_alike_or_says_why_not(stage, caplog):
    @on_ranks(2)
    def _(rank):
        logger.addHandler(caplog.handler)
        Pair(Setup(stage, 2, "gpu").config(compile={"symmetric_memory": True})).train()
        if rank == 0 and stage == 2:
            assert "has no effect: it is for weights that stage 3 shards" in caplog.text
        elif rank == 0 and gpus.MODE == "simulated":
            assert "falls short: NCCL finds that these GPUs cannot map" in caplog.text
            assert gpus.simulator().SimulatedCalls(b"ncclCommRegister") == 2


def test_hosts_talk_through_gloo_beside_nccl(monkeypatch, tmp_path):
    @on_ranks(2)
    def _(rank):
        monkeypatch.setattr("socket.gethostname", lambda: f"host{rank}")
        Pair(Setup(3, 2, "gpu").config()).train()
        pair = Pair(Setup(3, 2, "gpu").config())
        with pytest.raises(RuntimeError, match="different operations"):
            (pair.engine.save_16bit_model if rank else pair.engine.save_checkpoint)(tmp_path)


@pytest.mark.parametrize("stage", [0, 3])
def test_gradients_are_rounded_for_travel_and_once_more_between_hosts(stage, monkeypatch):
    @on_ranks(4)
    def _(rank):
        monkeypatch.setattr("socket.gethostname", lambda: f"host{rank // 2}")
        model = torch.nn.Linear(500, 1, bias=False)
        config = Setup(stage, 4, "gpu").config(communication_data_type="bf16")
        engine = shardline.initialize(model=model, optimizer=SGD, config=config)[0]
        inputs = randn(0, 4, 500).to(engine.device)
        engine.backward(engine(inputs[rank]).sum())
        gradient = shardline.utils.safe_get_full_grad(model.weight)[0]
        of_hosts = inputs.cpu().bfloat16().float().view(2, 2, 500).mean(1).bfloat16()
        expected = of_hosts.float().mean(0)
        assert torch.equal(gradient.cpu(), expected if stage else expected.bfloat16().float())


def test_two_ranks_on_one_gpu_are_refused(monkeypatch):
    @on_ranks(2)
    def _(rank):
        monkeypatch.setattr(gpu.Gpu, "identity", lambda self: "the same")
        with pytest.raises(ValueError, match="ranks 0 and 1 have the same GPU"):
            Pair(Setup(1, 2, "gpu").config())


def test_running_out_of_memory_is_explained(monkeypatch):
    def too_much(*_):
        if gpus.MODE == "real":
            torch.empty(1 << 50, dtype=torch.uint8)
        raise torch.OutOfMemoryError("CUDA out of memory")

    @on_ranks(2)
    def _(rank):
        pair = Pair(Setup(0, 2, "gpu").config(), lambda: mlp(13, 500, 3), ADAMW)
        with pair.model[2].register_forward_hook(too_much):
            with pytest.raises(torch.OutOfMemoryError) as failure:
                regression(pair.engine, 0)
            (note,) = failure.value.__notes__
            assert "lower config key 'train_micro_batch_size_per_gpu'" in note
            assert "of whole weights" in note

        pair.reference_backward(regression)
        pair.engine.backward(regression(pair.engine, pair.seed(rank)))
        explanation = r"(?s)bytes of first moments.*of gradient shards.*stage to 1.*CUDA out of"
        with monkeypatch.context() as patch:
            patch.setattr(gpu.Gpu, "allocate", too_much)
            with pytest.raises(torch.OutOfMemoryError, match=explanation):
                pair.engine.step()
        pair.engine.step()  # Nothing was lost.
        pair.reference_step()
