"""Writes a connection's last operations as a JSON trace of Chrome's, which Perfetto opens."""

import json
import os
import secrets
import time
from pathlib import Path
from typing import Any

from shardline._job.connection import JobConnection
from shardline._job.health.journal import LANES, JournalEntry
from shardline._util.paths import expand


def write(connection: JobConnection, path: str | os.PathLike[str]) -> None:
    """Replaces the file at once, so that several ranks may write the same one."""
    events = _events(connection.health.journals(), connection.rendezvous.job_ranks)
    text = json.dumps({"traceEvents": events})
    path = expand(path)
    draft = Path(f"{path}.{secrets.token_hex(4)}")
    try:
        draft.write_text(text)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        draft.unlink(missing_ok=True)


def write_if_asked(connection: JobConnection, name: str) -> str:
    """After a failure. Returns what to tell the user."""
    if not (directory := os.environ.get("SHARDLINE_TRACE_DIR")):
        return ""
    rank = connection.rendezvous.job_ranks[connection.rendezvous.rank]
    try:
        path = Path(expand(directory), f"{name}-rank-{rank}-{connection.pid}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        write(connection, path)
    except (OSError, ValueError) as error:
        return f"The trace could not be written to SHARDLINE_TRACE_DIR: {error}"
    return f"The ranks' last operations are in {path}"


def _events(entries: list[JournalEntry], ranks: list[int]) -> list[dict[str, Any]]:
    now = time.time_ns()
    start = min((entry.begin_ns for entry in entries), default=now)
    known = {entry.rank for entry in entries}
    events: list[dict[str, Any]] = [
        _title("process", rank, 0, f"rank {rank}" + ("" if rank in known else " (no record)"))
        for rank in ranks
    ]
    # Slices of one track must not overlap, and messages do. For each rank and lane, when each of
    # its tracks is free again.
    tracks: dict[tuple[int, int], list[int]] = {}
    for rank, lane, number, description, begin, end, failed in entries:
        ends = tracks.setdefault((rank, lane), [])
        index = next((i for i, free in enumerate(ends) if free <= begin), len(ends))
        thread = 1000 * (lane + 1) + index
        if index == len(ends):
            ends.append(0)
            events.append(_title("thread", rank, thread, LANES[lane]))
        ends[index] = max(end or now, begin)
        state = "failed" if failed else "done" if end else "not finished"
        events.append(
            {"ph": "X", "name": description, "pid": rank, "tid": thread}
            | {"ts": (begin - start) / 1000, "dur": (ends[index] - begin) / 1000}
            | {"args": {"call": number, "state": state}}
        )
    return events


def _title(of: str, rank: int, thread: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": f"{of}_name", "pid": rank, "tid": thread, "args": {"name": name}}
