"""What a restarted job goes on from. tests/host_loss_test.py kills real launchers at any moment."""

import os
import stat

import gpus
import pipelines
import pytest
import torch
from ranks import Setup, on_ranks, setups
from restarting import Job, assert_same_files
from snapshot_runs import COPYING, STEPS, config_of, life, make_model, start, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardline
from shardline._checkpoint.snapshot_schedule import Schedule

DEVICE = "cuda" if gpus.CUDA else "cpu"


@setups(ranks=(2, 3), paths=["copying", "shared"])
def test_a_job_that_loses_each_host_in_turn_has_the_bits_of_an_unbroken_one(setup, tmp_path):
    settings = {"setup": setup, "bf16": {"enabled": setup.stage % 2 == 1}}
    on_ranks(setup.ranks)(life(0, STEPS, tmp_path / "unbroken", every_steps=None, **settings))
    with Job(tmp_path, [0, 0, 1][-setup.ranks :]) as job:
        job.attempt(life(0, 2, **settings))
        job.lose(0)
        job.attempt(life(2, 3, **settings))
        job.lose(1)
        job.attempt(life(3, STEPS, tmp_path / "broken", **settings))
    assert_same_files(tmp_path / "broken", tmp_path / "unbroken")


def test_a_snapshot_counts_only_once_the_loop_has_gone_on_from_it(tmp_path):
    def killed_after_a_step(rank):
        engine = start(every_steps=2)
        train(engine, 3)
        engine.step()
        engine.backward(engine(torch.ones(3, 8, device=engine.device)).sum())
        engine.step()
        engine.wait_for_checkpoint()
        assert engine.global_steps == 4

    with Job(tmp_path, [0, 1]) as job:
        job.attempt(killed_after_a_step)
        job.attempt(life(2, 2, every_steps=2))


def damage(job, host):
    for file in job.files(host)[:2]:
        for offset in range(3 * 4096, os.fstat(file).st_size - 2**18, 2**14):
            os.pwrite(file, b"\xff\x00\xff", offset)


def test_a_damaged_copy_gives_way_to_its_mirror_and_two_are_an_error(tmp_path):
    def is_refused(rank):
        with pytest.raises(RuntimeError, match=r"at least 3 steps.*no checkpoint.*wrong checksum"):
            start()

    with Job(tmp_path, [0, 1]) as job:
        job.attempt(life(0, 3))
        damage(job, 0)
        job.attempt(life(3, 3))
        damage(job, 1)
        job.attempt(is_refused)


def save_third(engine, **arguments):
    if engine.global_steps == 3:
        engine.save_checkpoint("../run", **arguments)


def test_the_newer_of_snapshot_and_checkpoint_counts_and_two_lost_hosts_fall_back(tmp_path):
    on_ranks(3)(life(0, STEPS, tmp_path / "unbroken", every_steps=None))

    def is_refused(rank):
        with pytest.raises(RuntimeError, match=r"no whole snapshot.*global_step3' is gone"):
            start()

    with Job(tmp_path, [0, 1, 2]) as job:
        job.attempt(life(0, 3, after_step=save_third, every_steps=2))
        job.attempt(life(3, 5))
        job.lose(2)
        job.attempt(life(5, 5))
        job.lose(1)  # The new host 2 has had no time to take its shards.
        job.attempt(life(3, STEPS, tmp_path / "broken"))
        job.lose(0, 1)
        (tmp_path / "run").rename(tmp_path / "moved")
        job.attempt(is_refused)
    assert_same_files(tmp_path / "broken", tmp_path / "unbroken")


def test_the_loads_of_a_restarted_script_do_not_undo_its_snapshot(tmp_path, capfd):
    on_ranks(2)(lambda rank: start(every_steps=None).save_checkpoint(tmp_path / "pretrained"))

    def script(began_at, until, path=None, client_state=None, keeps=False, **settings):
        def body(rank):
            engine = start(**settings)
            state = {"sum": 0}
            shardline.resume(engine, client_state=state if keeps else None)
            engine.load_checkpoint(tmp_path / "pretrained", load_module_only=True)
            _, loaded = engine.load_checkpoint("../run")
            assert engine.global_steps == began_at
            if keeps:
                assert state == {"sum": began_at} == (loaded or state)
            engine.optimizer.register_step_pre_hook(lambda *_: state.update(sum=state["sum"] + 1))

            train(engine, until, lambda: save_third(engine, client_state=client_state))
            if path:
                engine.save_16bit_model(tmp_path, path)

        return body

    def job_in(name):
        (tmp_path / name).mkdir()
        return Job(tmp_path / name, [0, 1])

    with job_in("unbroken run") as job:
        job.attempt(script(0, STEPS, "unbroken", every_steps=None))
    with job_in("plain") as job:
        for began_at, until in [(0, 2), (2, 4), (4, STEPS)]:
            job.attempt(script(began_at, until, "broken"))
    assert_same_files(tmp_path / "broken", tmp_path / "unbroken")
    assert "in place of" not in capfd.readouterr().err

    with job_in("with a state") as job:
        job.attempt(script(0, 5, client_state={"sum": 3}, keeps=True))
        job.attempt(script(5, 5, client_state={"sum": 3}, keeps=True))
    with job_in("with a state that only checkpoints have") as job:
        job.attempt(script(0, 5, client_state={"step": 3}))
        job.attempt(script(3, STEPS, "broken", client_state={"step": 3}))
    assert_same_files(tmp_path / "broken", tmp_path / "unbroken")


def test_a_job_that_began_from_a_checkpoint_can_go_back_to_it(tmp_path):
    on_ranks(3)(
        life(0, 2, every_steps=None, after_step=lambda e: e.save_checkpoint(tmp_path / "old"))
    )

    def script(rank):
        engine = start()
        engine.load_checkpoint(tmp_path / "old")
        assert engine.global_steps == 2
        train(engine, 5)

    def without_the_load(rank):
        with pytest.raises(RuntimeError, match=r"no whole snapshot.*was not resumed"):
            train(start(), 1)

    with Job(tmp_path, [0, 1, 2]) as job:
        for body in (script, without_the_load, script):
            job.attempt(body)
            job.lose(0, 1)


def test_a_snapshot_that_the_loop_has_changed_the_state_after_does_not_count(tmp_path):
    def prune(engine):
        if engine.global_steps == 3:
            engine.module[3].weight.data.mul_(0.5)

    def go_back(engine):
        if engine.global_steps == 4 and not os.path.exists("gone back"):
            engine.load_checkpoint("../run")
            open("gone back", "w").close()
            train(engine, 3)
            raise InterruptedError

    def killed_after_going_back(rank):
        with pytest.raises(InterruptedError):
            life(2, 5, after_step=lambda e: (prune(e), save_third(e), go_back(e)))(rank)

    on_ranks(2)(life(0, STEPS, tmp_path / "unbroken", prune, every_steps=None))
    with Job(tmp_path, [0, 1]) as job:
        job.attempt(life(0, 3, after_step=prune))
        job.attempt(killed_after_going_back)
        job.attempt(life(3, STEPS, tmp_path / "broken"))
    assert_same_files(tmp_path / "broken", tmp_path / "unbroken")


def test_a_hook_may_write_in_each_step_and_the_loader_may_come_late(tmp_path):
    def script(began_at, until, path, **settings):
        def body(rank):
            engine = start(**settings)
            assert engine.global_steps == began_at
            engine.training_dataloader = None
            engine.training_dataloader = engine.deepspeed_io(torch.randn(36, 8, generator=seeded()))
            weight = engine.module[3].weight
            engine.optimizer.register_step_post_hook(lambda *_: weight.data.clamp_(-0.03, 0.03))
            train(engine, until)
            engine.save_16bit_model(tmp_path, path)

        return body

    def seeded():
        return torch.Generator(DEVICE).manual_seed(1)

    on_ranks(2)(script(0, STEPS, "unbroken", every_steps=None))
    with Job(tmp_path, [0, 1]) as job:
        job.attempt(script(0, 4, "broken"))
        job.attempt(script(4, STEPS, "broken"))
    assert_same_files(tmp_path / "broken", tmp_path / "unbroken")


def test_a_job_that_had_no_steps_left_still_loads_its_best_checkpoint(tmp_path):
    def script(rank):
        engine = start(every_steps=9)
        engine.load_checkpoint("../run")
        if engine.global_steps == 0:
            train(engine, 2)
            engine.save_checkpoint("../run", "best")
            train(engine, 4)
        engine.save_checkpoint("../run")
        assert engine.global_steps == 4
        engine.load_checkpoint("../run", "best")
        assert engine.global_steps == 2

    with Job(tmp_path, [0, 1]) as job:
        for _ in range(3):
            job.attempt(script)


def test_frozen_weights_that_the_script_has_loaded_are_never_left_out(tmp_path):
    def frozen_engine(seed, **settings):
        model = make_model()
        model[0].requires_grad_(False).bias.data.fill_(seed)
        return start(model=model, **settings)

    def script(rank):
        engine = frozen_engine(0, every_steps=2)
        engine.load_checkpoint(tmp_path / "base", load_module_only=True)
        train(engine, 3, lambda: save_third(engine, exclude_frozen_parameters=True))
        assert engine.module[0].bias.sum() == 300

    on_ranks(2)(lambda rank: frozen_engine(1, every_steps=None).save_checkpoint(tmp_path / "base"))
    with Job(tmp_path, [0, 1]) as job:
        job.attempt(script)
        job.attempt(script)


class Counter:
    def __init__(self):
        self.drawn = 0

    def state_dict(self):
        return {"drawn": self.drawn}

    def load_state_dict(self, state):
        self.drawn = state["drawn"]


def plain_loop(began_at, until, path=None, every_steps=1, kind=torch.optim.AdamW):
    def body(rank):
        model = make_model()
        config = config_of(COPYING, every_steps)
        model, optimizer = shardline.shard(model, kind(model.parameters(), 0.01), config=config)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        scaler = torch.amp.GradScaler(DEVICE, init_scale=4.0, growth_interval=2)
        torch.manual_seed(rank)
        data = Counter()
        first = shardline.resume(model, scheduler, scaler, {"data": data})
        assert first == data.drawn == began_at
        for step in range(first, until + 1):
            data.drawn += 1
            inputs = torch.randn(3, 8).to(DEVICE)
            scaler.scale(model(inputs).square().mean()).backward()
            if step == until:
                break
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if step % 2:  # As at the end of an epoch.
                scheduler.step()
        assert scaler.get_scale() == 4 * 2 ** (until // 2)
        shardline.save_weights(model, path or "weights")

    return body


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
def test_a_plain_loop_goes_on_with_its_scheduler_scaler_and_data(kind, tmp_path):
    on_ranks(2)(plain_loop(0, STEPS, tmp_path / "unbroken", None, kind))
    with Job(tmp_path, [0, 1]) as job:
        for began_at, until in [(0, 2), (2, 3), (3, STEPS)]:
            job.attempt(plain_loop(began_at, until, tmp_path / "broken", kind=kind))
            job.lose(until % 2)
    assert_same_files(tmp_path / "broken", tmp_path / "unbroken")


def test_one_ranks_place_in_the_data_is_not_given_to_another(tmp_path, monkeypatch):
    monkeypatch.setattr(Counter, "__iter__", lambda self: iter(()), raising=False)

    def is_refused(rank):
        with pytest.raises(ValueError, match=r"client_state\['data'\] has one rank's place"):
            plain_loop(2, 3)(rank)

    with Job(tmp_path, [0, 1]) as job:
        job.attempt(plain_loop(0, 2))
        job.hosts = [1]
        job.attempt(is_refused)


def step_once(model, optimizer):
    model(torch.randn(3, 8, device=DEVICE)).sum().backward()
    optimizer.step()


def sharded():
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    return shardline.shard(model, optimizer, config=config_of(COPYING))


def forgets_to_resume():
    step_once(*sharded())


def hides_its_scheduler():
    model, optimizer = sharded()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    shardline.resume(model)
    step_once(model, optimizer)


def trains_twice():
    train(start(), 1)
    start()


def trains_two():
    first = start()
    start()
    return first


def clamps_after_each_step():
    engine = start()
    train(engine, 4, lambda: engine.module[5].bias.data.sub_(1))


def counts_after_each_step():
    shardline.resume(engine := start(), client_state=(state := {"steps": 0}))
    train(engine, 4, lambda: state.update(steps=engine.global_steps))


def writes(write):
    def script():
        engine = start()
        with torch.no_grad():
            write(engine.module)
        train(engine, 1)

    return script


def writes_in_a_block(model):
    with shardline.zero.GatheredParameters([model[3].weight], modifier_rank=0):
        model[3].weight.data.zero_()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (forgets_to_resume, r"Call shardline.resume\(model\)"),
        (hides_its_scheduler, "a scheduler that the snapshots do not know"),
        (trains_twice, "trains one model, once"),
        (counts_after_each_step, r"client_state\['steps'\] is written after each"),
        (trains_two, "trains one model, once"),
        (clamps_after_each_step, "'5.bias' is written after each update"),
        (writes(lambda model: model[3].weight.zero_()), "'3.weight' was written between"),
        (writes(lambda model: model[3].weight.data.zero_()), "'3.weight' was written between"),
        (writes(writes_in_a_block), "'3.weight' was written between"),
        (writes(lambda model: model[5].bias.data.zero_()), "'5.bias' was written between"),
        (lambda: start(every_steps=-1), r"every_steps.* must be a whole number.*or \"auto\""),
        (lambda: start(own={"memory_budget": {"device": "1MiB", "host": "1MiB"}}), "of snapshots"),
    ],
)
def test_a_script_that_could_not_go_on_rightly_is_told_in_its_first_life(script, message, tmp_path):
    def body(rank):
        with pytest.raises((RuntimeError, ValueError), match=message):
            script()

    with Job(tmp_path, [0, 1]) as job:
        job.attempt(body)


def test_snapshots_need_the_launcher_but_a_model_that_only_evaluates_does_not():
    @on_ranks(1)
    def _(rank):
        with pytest.raises(ValueError, match="needs a job that `shardline run` has started"):
            start()
        model, _ = shardline.shard(make_model(), None, config=config_of(COPYING))
        assert shardline.resume(model) == 0


def test_the_memory_is_private_predicted_and_does_not_grow(tmp_path):
    def body(rank):
        engine = start(own={"memory_budget": {"device": "1GiB"}})
        engine.module.to(engine.device)  # That is no write.
        train(engine, 8)
        report = engine.memory_report()
        held, predicted = (
            sum(tier.get("snapshots", 0) for tier in part["memory"].values())
            for part in (report, report["prediction"])
        )
        assert 2 * 12 * sum(param.numel() for param in engine.parameters()) < held <= predicted

    with Job(tmp_path, [0, 1]) as job:
        job.attempt(body)
        files = [os.fstat(file) for file in job.files(0)]
    assert {(stat.S_IMODE(file.st_mode), file.st_nlink) for file in files} == {(0o600, 0)}
    assert sum(file.st_blocks for file in files) * 512 < 2**21


@pytest.mark.parametrize(("step_s", "cost_s"), [(1, 0.5), (0.01, 2), (5, 0.1), (0.3, 0.3)])
def test_auto_spends_close_to_three_percent_and_no_more(step_s, cost_s):
    now, spent, looks = 0.0, [], []
    schedule = Schedule("auto", lambda: now)
    for step in range(1, 100_000):
        now += step_s * (60 if step == 2 else 1)  # One step compiles.
        if schedule.is_due(step, lambda: cost_s, lambda own: looks.append(own) or own):
            schedule.begin_snapshot()
            spent.append(now)
            now += cost_s
    share = cost_s * (len(spent) - 1) / (spent[-1] - spent[0])
    assert 0.9 * min(0.03, cost_s / (cost_s + step_s)) < share <= 0.03
    assert len(looks) < 30 * len(spent)


def pipeline_step(mesh):
    run = pipelines.Run(stage=1, tied=False)
    module = run.module(mesh)
    schedule = run.schedule_of(pipelines.stage_of(module, mesh))
    return module, mesh["dp"], 1, lambda step: pipelines.feed(schedule.step, mesh, step)


def tensor_step(mesh):
    module = make_model()
    parallelize_module(module, mesh["tp"], {"3": ColwiseParallel(), "5": RowwiseParallel()})
    return module, mesh["dp"], 3, lambda step: backward(module, step, mesh["dp"].get_local_rank())


def hybrid_step(mesh):
    module = make_model()
    return module, mesh, 3, lambda step: backward(module, step, mesh.get_rank())


def backward(module, step, sample):
    torch.manual_seed(10 * step + sample)
    module(torch.randn(3, 8)).square().mean().backward()


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("build", "names"),
    [(pipeline_step, ("pp", "dp")), (tensor_step, ("dp", "tp")), (hybrid_step, ("copy", "dp"))],
)
def test_a_mesh_outlives_the_host_of_a_whole_stage_or_replica(build, names, tmp_path):
    def script(began_at, until, path, every_steps=1):
        def body(rank):
            module, data, stage, run = build(init_device_mesh("cpu", (2, 2), mesh_dim_names=names))
            optimizer = torch.optim.AdamW(
                module.parameters(), 0.01 * (1 + (stage == 1) * (rank // 2))
            )
            config = config_of(Setup(stage, 4, "copying"), every_steps)
            shardline.shard(module, optimizer, mesh=data, config=config)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            assert shardline.resume(module, scheduler) == began_at
            for step in range(began_at, until):
                run(step)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
            shardline.save_weights(module, tmp_path / path)

        return body

    on_ranks(4)(script(0, 4, "unbroken", None))
    with Job(tmp_path, [0, 0, 1, 1]) as job:
        job.attempt(script(0, 3, "broken"))
        job.lose(0)
        job.attempt(script(2, 4, "broken"))
    assert_same_files(tmp_path / "broken", tmp_path / "unbroken")
