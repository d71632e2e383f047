import pytest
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
