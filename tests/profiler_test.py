"""What torch.profiler shows of our phases and collectives."""

import collections
import json
import re

import backend_ranks
import gpus
import pytest
import torch
import torch.distributed as dist
from parity import ADAMW, Pair, mlp, regression
from ranks import Setup, on_ranks, setups
from torch import nn
from torch.profiler import ProfilerActivity, profile, schedule

import shardline

PREFIX = "shardline::"
CPU = [ProfilerActivity.CPU]
pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")
# The ranges of a GPU's streams are those of the launches.
HAS_LANES = not gpus.MODE


def ours(profiler):
    return [event for event in profiler.events() if event.name.startswith(PREFIX)]


def counts(profiler):
    """By the first word of the name."""
    found = collections.Counter()
    for row in profiler.key_averages():
        if row.key.startswith(PREFIX):
            found[re.search(r"::(\w+)", row.key)[1]] += row.count
    return found


def sizes(profiler, name, label=""):
    matches = (re.match(rf"{PREFIX}{name} (\d+) B.*{label}", e.name) for e in ours(profiler))
    return [int(match[1]) for match in matches if match]


def step(engine):
    engine.backward(regression(engine, dist.get_rank()))
    engine.step()


def blocks():
    """Every shard is whole blocks, so that no padding travels."""
    return nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(3)))


@setups(stages=[2, 3], ranks=[2], paths=["copying", "shared"], tiers=False)
def test_phases_and_collectives_with_their_bytes(setup, tmp_path):
    weight_bytes = 128 * 128 * 4

    def loss_of(model, seed):
        return model(torch.full((4, 128), 1 + seed % 7.0)).square().mean()

    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config({"reduce_bucket_size": 8192}), blocks)
        pair.train(loss_of, steps=3)
        engine, cycles = pair.engine, []

        def check(profiler):
            found = counts(profiler)
            assert [found[phase] for phase in ("forward", "backward", "update")] == [2, 2, 2]
            assert (found["take_gradient"], found["update_shards"]) == (6, 2)
            assert sum(sizes(profiler, "reduce_gradients")) == 2 * 3 * weight_bytes
            assert len(sizes(profiler, "all_gather", "the gradient norm")) == 2
            if setup.path != "shared":
                sent = sizes(profiler, "(?:all_to_all|reduce_scatter)", "the reduction of")
                assert sum(sent) == 2 * 3 * weight_bytes
            if setup.path != "shared" and setup.stage == 3:
                first = sizes(profiler, "all_gather", "the gather of '0.weight'")
                assert first == [weight_bytes] * 4 and found["wait_for_weights"] >= 12
            if setup.path != "shared" and setup.stage == 2:
                assert sum(sizes(profiler, "all_gather", "the update of")) == 2 * 3 * weight_bytes

            profiler.export_chrome_trace(str(tmp_path / "trace.json"))
            events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
            events = [e for e in events if e["name"].startswith(PREFIX) and "gpu" not in e["cat"]]
            threads = {re.search(r"::(\w+)", e["name"])[1]: e["tid"] for e in events}
            assert (threads["reduce_gradients"] != threads["forward"]) == HAS_LANES
            # Each reduction lies where it happened, between a backward pass and its update.
            starts = [e["ts"] for e in events if e["name"] == f"{PREFIX}backward"]
            ends = [e["ts"] + e["dur"] for e in events if e["name"] == f"{PREFIX}update"]
            for event in (e for e in events if "reduce_gradients" in e["name"]):
                spans = zip(sorted(starts), sorted(ends), strict=True)
                assert any(a < event["ts"] < event["ts"] + event["dur"] < b for a, b in spans)
            cycles.append(found)

        plan = schedule(wait=0, warmup=1, active=2, repeat=2)
        # Only one rank profiles, which must not change what the ranks exchange.
        with profile(activities=CPU, schedule=plan, on_trace_ready=check) as profiler:
            for _ in range(6):
                engine.backward(loss_of(engine, pair.seed(rank)))
                engine.step()
                pair.steps += 1
                if rank == 0:
                    profiler.step()
        assert len(cycles) == (2 if rank == 0 else 0)
        pair.steps -= 6
        for _ in range(6):
            pair.reference_backward(loss_of)
            pair.reference.step()
            pair.steps += 1
        pair.check()


@setups(stages=[3], ranks=[2], paths=["copying"], tiers=False)
def test_offload_checkpoints_and_a_backward_pass_of_the_scripts(setup, tmp_path):
    config = Setup(3, 2, setup.path, ("nvme", "nvme")).config()
    config["shardline"]["async_save"] = True

    @on_ranks(2)
    def _(rank):
        model = nn.Sequential(collections.OrderedDict({'a "b"\\': mlp()}))
        engine = shardline.initialize(model=model, optimizer=ADAMW, config=config)[0]
        with profile(activities=CPU) as profiler:
            regression(engine, rank).backward()
            engine.step()
            engine.save_checkpoint(tmp_path)
            engine.wait_for_checkpoint()
            engine.load_checkpoint(tmp_path)
            engine.save_16bit_model(tmp_path)
            engine.save_checkpoint(tmp_path, "unfinished")
        found = counts(profiler)
        phases = ("backward", "save_checkpoint", "load_checkpoint", "save_weights")
        assert [found[name] for name in phases] == [1, 2, 1, 1]
        assert found["save_in_background"]
        for name in ("fetch_weights", "offload_read", "offload_update", "offload_write"):
            assert found[name], name
        (backward,) = (e.time_range for e in ours(profiler) if e.name == f"{PREFIX}backward")
        taken = [e.time_range for e in ours(profiler) if "take_gradient" in e.name]
        assert len(taken) == 6 and all(backward.start < t.start < backward.end for t in taken)
        profiler.export_chrome_trace(str(path := tmp_path / f"{rank}.json"))
        assert any("'a _b__.0." in e["name"] for e in json.loads(path.read_text())["traceEvents"])

        with profile(activities=CPU) as profiler:  # That save belongs to the profile before.
            engine.wait_for_checkpoint()
        assert set(counts(profiler)) == {"wait_for_save"}


@pytest.mark.cpu_only
def test_a_profiler_that_takes_only_ranges_gets_the_launches():
    """emit_nvtx is of that kind, but needs CUDA. torch's older profiler uses the same callbacks."""

    @on_ranks(2)
    def _(rank):
        engine = Pair(Setup(3, 2, "copying").config()).engine
        with torch.autograd.profiler_legacy.profile() as profiler:
            torch.autograd.profiler._run_on_profiler_start()  # As emit_nvtx does.
            step(engine)
            torch.autograd.profiler._run_on_profiler_stop()
        everywhere = torch.profiler._ExperimentalConfig(profile_all_threads=True)
        with profile(activities=CPU, experimental_config=everywhere) as of_all_threads:
            step(engine)
        for found in (counts(profiler), counts(of_all_threads)):
            assert found["forward"] == found["update"] == 1
            assert found["all_gather"] > 3 and found["reduce_gradients"] > 0


@pytest.mark.cpu_only
def test_a_profiler_neither_breaks_a_graph_nor_compiles_it_again():
    @on_ranks(2)
    def _(rank):
        engine = Pair(Setup(3, 2, "copying").config()).engine
        engine.compile(backend="aot_eager", compile_kwargs={"fullgraph": True})
        step(engine)
        with torch.compiler.set_stance("fail_on_recompile"), profile(activities=CPU) as profiler:
            step(engine)
        assert counts(profiler)["forward"] == 1
        assert sizes(profiler, "all_gather", "the gather of '0.weight'")


@pytest.mark.cpu_only
def test_a_plain_loop_over_shard():
    config = {
        "zero_optimization": {"stage3_param_persistence_threshold": 0},
        "shardline": {"share_memory": False},
    }

    @on_ranks(2)
    def _(rank):
        for how in ("eager", "in place", "wrapped"):
            model = mlp()
            model, optimizer = shardline.shard(model, ADAMW(model.parameters()), config=config)
            if how == "in place":
                model.compile(backend="aot_eager", fullgraph=True)
            if how == "wrapped":
                model = torch.compile(model, backend="aot_eager")

            def train(model=model, optimizer=optimizer):
                regression(model, rank).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()

            train()
            with (
                torch.compiler.set_stance("fail_on_recompile"),
                profile(activities=CPU) as profiler,
            ):
                train()
            found = counts(profiler)
            # Dynamo looks through the model's call, and names the compiled region itself.
            assert found["forward"] == (how != "wrapped"), how
            assert found["backward"] == found["update"] == 1, how
            assert sizes(profiler, "all_gather", "the gather of '0.weight'"), how
            assert sizes(profiler, "reduce_gradients"), how


@pytest.mark.cpu_only
def test_the_backends_collectives():
    @backend_ranks.on(backend_ranks.one_host(2))
    def _(rank):
        own, whole = torch.ones(8), torch.empty(16)
        with profile(activities=CPU) as profiler:
            dist.all_reduce(own)
            dist.all_gather_into_tensor(whole, own)
            dist.reduce_scatter_tensor(own, whole, async_op=True).wait()
            dist.barrier()
            dist.recv(own, 0) if rank else dist.send(own, 1)
        names = [event.name.removeprefix(PREFIX) for event in ours(profiler)]
        assert [name for name in names if name != "wait"] == [
            "all_reduce 32 B",
            "all_gather 64 B",
            "reduce_scatter 64 B, queued",
            "barrier",
            f"{'recv' if rank else 'send'} 32 B, queued",
        ]
        assert names.count("wait") == 2
        assert own.tolist() == [4] * 8
