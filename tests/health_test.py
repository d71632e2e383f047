"""The health service's conclusions from the ranks' reports, and a Failure's way through C++."""

import dataclasses
import json
import secrets

import pytest

from shardline import _native
from shardline._job.health.failure import Failure, Kind, RankState
from shardline._job.health.reports import DeadlockFinder, Report, name_the_absent
from shardline._util.bridge import text_proto

pytestmark = pytest.mark.cpu_only
JOB_RANKS = [10, 11, 12, 13]


def fail(failure):
    """On a rank that is alone on its host. Returns the message, and what the network was given."""
    options = {"name": secrets.token_hex(8), "size": 2, "timeout_s": 60, "hosts": [0, 1]}
    given = []

    def explain(fields):
        given.append(Failure.from_dict(fields))
        return given[-1].to_text_proto()

    connection = _native.Connection(text_proto(options), _native.GlooLinks(0, 2), explain)
    return connection.fail(failure.to_text_proto()), given[-1]


@pytest.mark.parametrize("kind", Kind)
def test_a_failure_keeps_every_field_through_the_board_the_network_and_the_store(kind):
    state = RankState(3, 'the gather of "é"', "a.py:1 in f", True, "one\ntwo")
    sent = Failure(kind, [state], state, 0.25, 2**40, 0, "full", [1], [2], [state], state, True)
    _, received = fail(sent)
    assert received.code != 0
    assert dataclasses.replace(received, code=0) == sent
    assert Failure.from_dict(json.loads(received.to_json())) == received


def test_a_failure_of_python_gets_the_words_of_cpp():
    assert fail(Failure(Kind.INTERRUPT, [RankState(5)]))[0] == "rank 5 was interrupted"


def reports(tick, *operations, blocked=""):
    """Each rank is in a lane of its own, which the others have not begun."""
    idle = {str(rank): (0, "") for rank in range(len(operations))}
    return {
        rank: Report(
            tick=tick, lanes=idle | {str(rank): (1, call)}, location=f"a.py:{rank}", blocked=blocked
        )
        for rank, call in enumerate(operations)
    }


def absent_for(timeout, *operations, stopped=()):
    earlier, later = reports(0, *operations), reports(4, *operations)
    later |= {rank: earlier[rank] for rank in stopped}
    return name_the_absent(timeout, earlier, later, 0, JOB_RANKS)


def test_a_timeout_is_traced_to_the_ranks_that_are_idle_or_stopped():
    seen_here = RankState(13, "sum", "a.py:99")
    timeout = Failure(Kind.TIMEOUT, [RankState(11, "sum"), seen_here])
    found = absent_for(timeout, "sum", "sum", "", "sum", stopped=[3])
    assert found.ranks == [RankState(12, location="a.py:2", last_seen=True), seen_here]


@pytest.mark.parametrize(("other_end", "culprits"), [("", [11]), ("receive", [12, 13])])
def test_a_message_blames_its_other_end_unless_that_is_held_up(other_end, culprits):
    timeout = Failure(Kind.MESSAGE_TIMEOUT, [RankState(11)])
    found = absent_for(timeout, "receive", other_end, "", "")
    assert [state.rank for state in found.ranks] == culprits


def test_nobody_is_blamed_if_all_are_waiting():
    found = absent_for(Failure(Kind.TIMEOUT, [RankState(11)]), *"abcd")
    assert found.ranks == []
    assert [state.operation for state in found.waiting] == list("abcd")


def test_a_deadlock_must_last_and_block_every_rank():
    def first_finding(blocked):
        finder = DeadlockFinder(JOB_RANKS[:2])
        found = [finder.look(reports(tick, "a", "b", blocked=blocked)) for tick in range(20)]
        assert found[:2] == [None, None]
        return next(filter(None, found), None)

    states = [RankState(10, "a", "a.py:0"), RankState(11, "b", "a.py:1")]
    assert first_finding("call 1") == Failure(Kind.DEADLOCK, states)
    assert first_finding("") is None


def test_subgroups_that_are_at_different_calls_are_no_deadlock():
    def report(tick, rank):
        lanes = {f"pair {rank // 2}": (1 + rank // 2, "a slow gather")}
        return Report(tick=tick, lanes=lanes, location="", blocked="call 1")

    finder = DeadlockFinder(JOB_RANKS)
    assert not any(finder.look({r: report(tick, r) for r in range(4)}) for tick in range(20))
