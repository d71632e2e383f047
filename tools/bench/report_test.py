import itertools
from xml.etree import ElementTree

import curves_report
import pytest
import recovery_report
import report
from measure import Run


def runs(seconds, mib, losses=(10.0, 8.0)):
    return [Run([value], list(losses), mib) for value in seconds]


def test_ratios_are_to_the_faster_rival_and_the_smallest_peer():
    table = report.table(
        {
            "floor": runs([2, 2, 2], 100),
            "ddp": runs([3, 3, 3], 4000),
            "deepspeed-1": runs([9, 9, 9], 7000),
            "fsdp2-2": runs([6, 5, 30], 5000),
            "fsdp2-3": runs([4, 4, 4], 6000),
            "shardline-1": runs([2, 2.4, 9], 3000),
        }
    )
    assert (
        table.splitlines()[-1] == "| shardline-1 | 2.40 (2.00-9.00) | 1.20 | 2.50 | 3,000 | 0.75 |"
    )


def test_losses_are_compared_among_the_systems_that_train():
    measured = {
        "floor": runs([1], 1, (10, 10)),
        "ddp": runs([1], 1, (10, 8)),
        "shardline-3": runs([1], 1, (10, 8.8)),
    }
    with pytest.raises(SystemExit, match=r"at most 1\.0e-01"):
        report.check_losses(measured)
    report.check_losses(measured | {"shardline-3": runs([1], 1, (10, 8.001))})
    with pytest.raises(SystemExit, match="finite"):
        report.check_losses(measured | {"shardline-3": runs([1], 1, (10, float("nan")))})


def test_a_lossy_system_has_its_own_check_and_does_not_loosen_the_others():
    exact = {"ddp": runs([1], 1, (10, 8))}
    report.check_losses(exact | {"shardline-nvme-8bit-3": runs([1], 1, (10, 8.19))})
    for loss in (8.21, float("nan")):
        with pytest.raises(SystemExit, match="within 10%"):
            report.check_losses(exact | {"shardline-nvme-8bit-3": runs([1], 1, (10, loss))})
    with pytest.raises(SystemExit, match=r"within 0\.002"):
        report.check_losses(exact | {"shardline-nvme-3": runs([1], 1, (10, 8.19))})
    with pytest.raises(SystemExit, match="need an exact system"):
        report.check_losses({"shardline-quantized-3": runs([1], 1)})


def test_a_peer_that_rounds_is_a_rival_too():
    times = {"fsdp2-tuned-3": 8, "fsdp2-tuned-bf16-3": 6, "deepspeed-nvme-3": 1, "shardline-3": 2}
    table = report.table({system: runs([time], 1) for system, time in times.items()})
    assert table.splitlines()[-1].split(" | ")[3] == "3.00"


def test_a_curve_is_judged_against_the_exact_run_of_its_dtype():
    ends = {"exact": 4.0, "seed-1": 4.04, "seed-2": 3.98, "state": 4.01, "bf16": 5.0, "all": 5.05}
    results = {name: {"steps": [0, 9], "losses": [6, end]} for name, end in ends.items()}
    rows = [line.split(" | ") for line in curves_report.table(results).splitlines()[2:]]
    assert [row[2] for row in rows] == ["", "+1.00%", "-0.50%", "+0.25%", "", "+1.00%"]
    assert curves_report.missed(results) == ["all"]
    assert len(ElementTree.fromstring(curves_report.plot(results)).findall("{*}polyline")) == 8


def test_the_best_interval_grows_with_the_cost_of_a_save():
    def best(save_s):
        return recovery_report.best_interval(1, save_s, 10, period_s=60, seconds=600)

    assert best(0) == 1 < best(0.5) < best(8) < 40


def test_the_share_of_snapshots_is_the_slowness_of_their_steps_in_whole_intervals():
    durations = [3 if step in (2, 12, 22) else 1 for step in range(1, 24)]
    ends = enumerate(itertools.accumulate(durations), 1)
    events = [recovery_report.Event("step", time, step) for step, time in ends]
    events += [recovery_report.Event("snapshot", 0, step) for step in (1, 11, 21)]
    assert recovery_report.Run(0, events).snapshot_share() == (2, 4 / 24)


def test_steps_that_are_made_again_are_not_useful():
    steps = [(10, 1), (10.2, 2), (11, 3), (12, 4), (18, 3), (19, 4), (20, 5), (25, 6)]
    events = [recovery_report.Event("step", time, step) for time, step in steps]
    events.insert(4, recovery_report.Event("start", 17, 2))
    run = recovery_report.Run(launched=4, events=events, kills=[12.5])
    assert run.cold_start_s() == 6 and run.useful_steps(seconds=10) == 4
    assert run.recoveries() == [(2, 5.5)] and run.step_s() == 1
    picture = recovery_report.plot({"Shardline": run, "DeepSpeed": run}, 1.0, seconds=10)
    assert len(ElementTree.fromstring(picture).findall("{*}polyline")) == 3
