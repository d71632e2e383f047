"""The planner in eager mode: whatever it buys with the budget, the numbers stay."""

import json
import re
import types

import gpus
import pytest
import torch
import torch.distributed as dist
from parity import ADAMW, Experts, Pair, mlp, randn, regression
from ranks import Setup, on_ranks, setups

import shardline
from shardline._config.config import Config
from shardline._job.mesh import Mesh
from shardline._runtime.engine_options import engine_options
from shardline._runtime.peak_gauge import PeakGauge
from shardline._runtime.planning import StartPlanner
from shardline.utils import logger, safe_get_full_grad

MOVABLE = {"offload_opt_states": True, "offload_parameters": True}


def planned(setup, budget="1GiB", steps=3, disabled=(), zero=None, **extra):
    config = setup.config(zero, gradient_accumulation_steps=steps, **extra)
    config["shardline"]["memory_budget"] = {"device": budget}
    config["shardline"]["disabled_passes"] = list(disabled)
    return config


def wide():
    return mlp(13, 201, 203, 205, 207, 3)


def least_budget(setup, **extra):
    with pytest.raises(ValueError, match="can be met is") as caught:
        Pair(planned(setup, 1, **extra), wide, ADAMW)
    return int(re.search(r"can be met is (\d+) bytes", str(caught.value))[1])


def gathered(engine):
    return engine.memory_report()["memory"]["device"]["gathered weights"]


def spans_of_a_step(pair, path):
    """The names in each lane, measured and predicted."""

    def step():
        for micro_step in range(pair.engine.gradient_accumulation_steps()):
            pair.engine.backward(regression(pair.engine, pair.seed(pair.rank, micro_step)))
            pair.engine.step()

    step()  # The comparison after the last step has gathered the kept weights.
    with pair.engine.record_timeline(path):
        step()
    events = json.loads(path.read_text())["traceEvents"]
    lanes = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    found = [{"gather": [], "reduce": []}, {"gather": [], "reduce": []}]
    for event in (e for e in events if e["ph"] == "X"):
        assert event["dur"] >= 0
        lane = lanes[event["pid"], event["tid"]]
        found[event["pid"] - 1].setdefault(lane, []).append(event["name"])
    return found


@setups(stages=[1, 2, 3], ranks=[1, 3], paths=["shared", "gloo", "copying"])
def test_training_with_room_to_spare(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        bf16 = {"bf16": {"enabled": setup.stage == 3 and setup.path == "gloo"}}
        pair = Pair(planned(setup, compile=MOVABLE, **bf16), make_optimizer=ADAMW)
        pair.train(steps=3)
        report = pair.engine.memory_report()
        assert report["prediction"]["fits"]
        assert not report["plan"]["offloaded_state"]
        plans = [None] * setup.ranks
        dist.all_gather_object(plans, report["plan"])
        assert plans == [report["plan"]] * setup.ranks
        pair.engine.replan()
        assert pair.engine.memory_report()["prediction"] is None
        pair.train(steps=2)


@pytest.mark.cpu_only
@pytest.mark.parametrize("disabled", [(), ("keep",), ("defer",), ("prefetch",)], ids=str)
def test_each_byte_travels_once_a_step_unless_its_pass_is_off(disabled, tmp_path):
    @on_ranks(2)
    def _(rank):
        pair = Pair(
            planned(Setup(3, 2, "gloo"), disabled=disabled, zero={"stage3_prefetch_bucket_size": 0})
        )
        pair.train(steps=2)
        measured, predicted = spans_of_a_step(pair, tmp_path / f"{rank}.json")
        gathers = [name for name in measured["gather"] if "'2.weight'" in name]
        assert (
            len(gathers)
            == predicted["gather"].count("2.weight")
            == (6 if "keep" in disabled else 1)
        )
        reductions = sum("'4.bias'" in name for name in measured["reduce"])
        assert (
            reductions == predicted["reduce"].count("4.bias") == (3 if "defer" in disabled else 1)
        )
        assert "update" in measured["compute"]


@setups(stages=[3], ranks=[2], paths=["copying"])
def test_budgets_from_tight_to_ample_hold(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        extra = {"compile": MOVABLE, "steps": 2, "zero": {"reduce_bucket_size": 16384}}
        least, traffic = least_budget(setup, **extra), []
        for budget in (least, least + 800_000, least + 5_000_000):
            pair = Pair(planned(setup, budget, **extra), wide, ADAMW)
            pair.train(steps=3)
            report = pair.engine.memory_report()
            prediction = report["prediction"]
            assert report["peak"]["device"] <= budget
            for kind, held in report["memory"]["device"].items():
                assert held <= prediction["memory"]["device"][kind], kind
            traffic.append(sum(prediction["traffic"].values()))
        assert traffic[0] >= traffic[1] > traffic[2]


@setups(stages=[3], ranks=[2], paths=["copying"], tiers=False)
def test_habits_with_kept_weights_and_deferred_gradients(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(planned(setup))
        engine, reference = pair.engine, pair.reference
        pair.train(steps=2)
        assert "2.weight" in engine.memory_report()["plan"]["kept"]

        with torch.no_grad():
            pair.model[2].weight.mul_(0.5)
            reference.write(lambda index, master: master.mul_(0.5) if index == 2 else None)
            torch.testing.assert_close(regression(engine, 0), regression(reference.model, 0))
        kept = gathered(engine)
        engine.empty_partition_cache()
        assert gathered(engine) < kept
        pair.train(steps=2)
        assert gathered(engine) == kept

        # A gradient that is read in mid-window, and a window that ends early.
        pair.reference_backward(regression, micro_steps=2)
        engine.backward(regression(engine, pair.seed(rank, 0)))
        assert safe_get_full_grad(pair.model[2].weight).any()
        with pytest.raises(RuntimeError, match="between accumulation windows"):
            engine.replan()
        engine.step()
        engine.backward(regression(engine, pair.seed(rank, 1)))
        engine.set_gradient_accumulation_boundary(True)
        engine.step()
        pair.reference_step()


@setups(stages=[2], ranks=[3], paths=["gloo", "copying"], tiers=False)
def test_idle_experts_with_deferred_gradients(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        Pair(planned(setup), Experts, ADAMW).train(lambda model, seed: model(seed), steps=3)


@pytest.mark.cpu_only
def test_larger_batches_take_memory_back_with_one_warning(caplog):
    @on_ranks(2)
    def _(rank):
        logger.addHandler(caplog.handler)
        pair = Pair(planned(Setup(3, 2, "gloo"), "24MiB", 1), wide)
        pair.train(steps=3)
        assert pair.engine.memory_report()["plan"]["kept"]
        pair.tolerance = 1e-4
        pair.train(lambda model, seed: model(randn(seed, 10_000, 13)).square().mean(), steps=2)
        report = pair.engine.memory_report()
        assert not report["plan"]["kept"]
        saved = 4 * 10_000 * (201 + 203 + 205 + 207)
        assert saved < report["prediction"]["memory"]["device"]["activations"] < 1.2 * saved
        assert caplog.text.count("the memory budget cannot be met") == (rank == 0)


@pytest.mark.cpu_only
def test_auto_chooses_the_stage_and_the_tiers(tmp_path):
    @on_ranks(3, stress=False)
    def _(rank):
        def choice(budget):
            config = planned(Setup(3, 3, "gloo"), budget, 2, zero={"reduce_bucket_size": 49152})
            disk = {"device": "nvme", "nvme_path": str(tmp_path)}
            config["zero_optimization"] |= {"stage": "auto", "offload_optimizer": disk}
            pair = Pair(config, lambda: mlp(13, *[601] * 9, 3), ADAMW)
            pair.train(steps=3)
            on_disk = bool(pair.engine.memory_report()["memory"]["disk"])
            return pair.engine.zero_optimization_stage(), on_disk

        assert [choice(b) for b in ("1GiB", "28MiB", "18MiB")] == [
            (1, False),
            (3, False),
            (3, True),
        ]
        with pytest.raises(ValueError, match="smallest budget that can be met"):
            choice("1MiB")


def deep():
    return mlp(13, *[301] * 5, 3)


@setups(stages=[3], ranks=[4], paths=["copying"], tiers=False)
def test_a_budget_on_two_hosts_chooses_the_shard_size_and_prices_each_link(setup, monkeypatch):
    @on_ranks(4, stress=False)
    def _(rank):
        monkeypatch.setattr("socket.gethostname", lambda: f"host{rank // 2}")

        def start(budget, steps=0, zero=None, **own):
            zero = {"reduce_bucket_size": 2**15} | (zero or {})
            config = planned(setup, budget, 2, ["keep", "defer"], zero)
            config["shardline"] |= own | ({} if gpus.MODE else {"transport": "auto"})
            pair = Pair(config, deep, ADAMW)
            if steps:
                pair.train(steps=steps)
            return pair.engine

        def shard_size(*arguments, **own):
            return start(*arguments, **own)._session.runtime.mesh.shard_size

        def links(engine):
            report, reports = engine.memory_report(), [None] * 4
            dist.all_gather_object(reports, (report["machine"], report["prediction"]))
            assert reports == reports[:1] * 4
            measured = {
                name for name, link in report["machine"]["domains"][0].items() if link["rate"]
            }
            return measured, report["prediction"]["traffic"]["reduced"]

        # The state takes 16 bytes for each parameter, and a quarter of the budget stays free.
        model = 4 * sum(param.numel() for param in deep().parameters())
        enough = int(2 * model / 0.75)
        assert links(start(2 * enough, 2)) == (
            {"gather", "replicas"},
            pytest.approx((2 + 1) * model / 2, rel=0.02),
        )
        assert links(start(2 * enough, 2, {"zero_hpz_partition_size": 2})) == (
            {"gather", "secondary"},
            pytest.approx(2 * model * 3 / 4, rel=0.02),
        )
        assert shard_size(enough) == 4
        assert shard_size(2 * enough, shard_size=4) == 4
        assert shard_size(2 * enough, reproducible=True) == 4


class Lone:
    """The rendezvous of a rank that has all others agree, or answer `others` to a shard size."""

    def __init__(self, others=None):
        self.others = others

    def exchange(self, topic, own, timeout_s):
        return [own, self.others] if topic == "shard size" and self.others is not None else [own]


GIB = 2**30


def chosen(
    budget, capacity=1000 * GIB, hosts=None, mesh=None, others=None, pieces=None, zero=(), model=()
):
    """For 64 ranks in hosts of 8, whose state takes 64 GiB without sharding."""
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 2**16, **dict(zero)},
        "shardline": {"memory_budget": {"device": int(budget)}},
    }
    options, mesh = Config(config, 64).options, mesh or Mesh.flat(range(64), 0)
    gpu = types.SimpleNamespace(usable_bytes=lambda: capacity)
    planner = StartPlanner(Lone(others), options, gpu, 8, 0)
    params = [{"numel": 2**22, "trainable": True}] * 2**10
    engine = engine_options(options, True) | {"params": params, "moments": 2} | dict(model)
    engine["planner"] = planner.planner_options()
    engine["mesh"] = {"domains": [{"pieces": pieces}] if pieces else []}
    hosts = hosts or [rank // 8 for rank in range(64)]
    return planner.choose_shard_size(engine, mesh, hosts).shard_size


@pytest.mark.cpu_only
def test_the_shard_size_is_the_smallest_that_leaves_a_quarter_of_the_budget():
    for size in (8, 16, 32):
        edge = 64 * GIB / size / 0.75
        assert [chosen(edge), chosen(1.05 * edge)] == [2 * size, size]
    assert chosen(500 * GIB) == 8  # Never a part of a host.


@pytest.mark.cpu_only
def test_replicas_take_no_memory_that_a_job_within_its_budget_could_need():
    # They add 7, 3 and 1 GiB, which must be at most half of what lies outside the budget.
    spare = (14.1, 13.9, 6.1, 5.9, 2.1, 1.9, -1)
    assert [chosen(60 * GIB, int((60 + gib) * GIB)) for gib in spare] == [8, 16, 16, 32, 32, 64, 64]


@pytest.mark.cpu_only
def test_replicas_leave_room_for_state_that_the_engine_does_not_have_at_the_start():
    assert chosen(100 * GIB, model={"moments": 0}) == 64  # The optimizer keeps its own.
    frozen = [{"numel": 2**22, "trainable": False}] * 2**10
    assert chosen(4 * GIB, model={"params": frozen}) == chosen(4 * GIB) == 32
    assert chosen(4 * GIB, model={"params": frozen, "moments": 0}) == 8  # It has no optimizer.


@pytest.mark.cpu_only
def test_the_shard_size_suits_the_hosts_the_experts_and_all_parts():
    ample = 100 * GIB
    assert chosen(ample, hosts=[0] * 64) == 64
    assert chosen(ample, hosts=[rank % 8 for rank in range(64)]) == 64
    assert chosen(ample, hosts=[0] * 8 + [1] * 24 + [2] * 32) == 32
    assert chosen(ample, pieces=[rank % 16 for rank in range(64)]) == 16
    assert chosen(ample, others=[32]) == 32
    assert chosen(ample, others=[]) == 64
    assert chosen(ample, zero={"offload_optimizer": {"device": "cpu"}}) == 64
    # Two tensor ranks, so each part has four ranks on a host.
    parts = Mesh(tuple(range(64)), 0, 1, 2, 32, tuple(range(32)))
    assert chosen(ample, mesh=parts, hosts=[rank % 32 // 4 for rank in range(64)]) == 4


@pytest.mark.cpu_only
def test_an_engine_without_a_budget_spends_nothing():
    @on_ranks(2)
    def _(rank):
        pair = Pair(Setup(3, 2, "gloo").config(gradient_accumulation_steps=2))
        pair.train(steps=2)
        report = pair.engine.memory_report()
        assert report["prediction"] is None
        assert report["plan"]["kept"] == report["plan"]["deferred"] == []
        assert report["memory"]["device"]["weight shards"] > 0
        with pytest.raises(RuntimeError, match="no planner"):
            pair.engine.replan()
        with pytest.raises(ValueError, match=r"disabled_passes.*some of recompute"):
            shardline.initialize(model=mlp(), config=planned(Setup(3, 2, "gloo"), disabled=["x"]))


class Allocator:
    """The counters of torch's allocator for a GPU."""

    def __init__(self, old_peak):
        self.counters = {"current": 0, "peak": old_peak, "allocated": 0}

    def change(self, size):
        counters = self.counters
        counters["current"] += size
        counters["allocated"] += max(size, 0)
        counters["peak"] = max(counters["peak"], counters["current"])


@pytest.mark.parametrize("old_peak", [0, 1 << 40])
@setups(stages=[2, 3], ranks=[2], paths=["copying"], tiers=False)
def test_a_temporary_between_two_looks_counts_and_later_growth_too(setup, old_peak):
    temporary, held = 64 << 20, 8 << 20

    @on_ranks(setup.ranks)
    def _(rank):
        pair, allocator = Pair(planned(setup, steps=1)), Allocator(old_peak)
        engine = pair.engine
        engine._session.runtime.native.set_memory_gauge(PeakGauge(allocator.counters.copy))

        def activations_after(steps, saved):
            for _ in range(steps):
                loss = regression(engine, rank)
                for size in (saved, temporary, -temporary):
                    allocator.change(size)
                engine.backward(loss)
                allocator.change(-saved)
                engine.step()
            return engine.memory_report()["prediction"]["memory"]["device"]["activations"]

        assert activations_after(4, held) == pytest.approx(held + temporary, rel=0.01)
        assert activations_after(1, 2 * held) == pytest.approx(2 * held + temporary, rel=0.01)
