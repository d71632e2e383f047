"""The set-ups that the parity tests run cover every pair of values, and stay few."""

import itertools

import pytest
import ranks


@pytest.fixture
def default(monkeypatch):
    monkeypatch.setattr(ranks, "EVERY_SETUP", False)
    return ranks.setups().args[1]


def pairs(rows):
    return {pair for row in rows for pair in itertools.combinations(enumerate(row), 2)}


def test_every_pair_meets(default):
    possible = itertools.product(range(4), (1, 2, 3), ranks.PATHS, (False, True))
    chosen = [(s.stage, s.ranks, s.path, s.tiers != ranks.RESIDENT) for s in default]
    assert pairs(chosen) == pairs(row for row in possible if row[0] > 0 or not row[3])


def test_stage_3_has_each_tier_and_several_ranks_on_each_path(default):
    sharded = [setup for setup in default if setup.stage == 3]
    assert {s.tiers for s in sharded} == {ranks.RESIDENT, ("nvme", "none"), ("nvme", "nvme")}
    assert {s.path for s in sharded if s.ranks > 1 and s.tiers == ranks.RESIDENT} == {*ranks.PATHS}


def test_they_stay_few(default):
    """Each is a case in dozens of tests. A new option should take turns, and not multiply them."""
    assert len(default) <= 20
