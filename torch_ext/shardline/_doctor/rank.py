"""The program of a rank. It runs each scenario that its supervisor names, and answers.

Its arguments are the descriptor of the connection, and the fields of a `Setting`.
"""

import ctypes
import faulthandler
import gc
import importlib
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from shardline._doctor.catalog import BY_NAME
from shardline._doctor.rank_process import STACK_SIGNAL
from shardline._doctor.reference import MismatchError
from shardline._doctor.training import Setting

_SET_PARENT_DEATH_SIGNAL = 1
_FRAMES = 4


def run(name: str, setting: Setting) -> str:
    module = importlib.import_module(f"shardline._doctor.{BY_NAME[name].module}")
    return str(getattr(module, name)(setting))


def _describe(error: Exception) -> str:
    if isinstance(error, MismatchError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[-_FRAMES:]
    places = [f"  {'/'.join(Path(f.filename).parts[-3:])}:{f.lineno} in {f.name}\n" for f in frames]
    return "".join(places + traceback.format_exception_only(error))


def main(connection: Connection, setting: Setting) -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    faulthandler.register(STACK_SIGNAL, all_threads=False)
    while not BY_NAME[name := connection.recv()].ends_job:
        try:
            result = run(name, setting)
            gc.collect()  # All ranks free their engines at the same point.
            connection.send((True, result))
        except Exception as error:
            connection.send((False, _describe(error)))
    run(name, setting)  # Its error ends the process, as it would end a script.


if __name__ == "__main__":
    descriptor, own, shared, timeout_s = sys.argv[1:]
    main(Connection(int(descriptor)), Setting(Path(own), Path(shared), float(timeout_s)))
