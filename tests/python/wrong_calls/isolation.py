"""Runs calls in forked processes, so that one which crashes or hangs is named, and the rest run."""

import multiprocessing
import os
import re
import resource
import signal
from pathlib import Path
from typing import NamedTuple

_PATIENCE_SECONDS = 20
_SPARE_BYTES = 2**30


class Outcome(NamedTuple):
    """With neither field set, the call returned."""

    error: str = ""
    death: str = ""


def outcomes_of(functions):
    """Calls each function. This process must have started no threads, as forks would lack them."""
    outcomes = []
    while len(outcomes) < len(functions):
        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = os.fork()
        if child == 0:
            _serve(functions[len(outcomes) :], sender)
        sender.close()
        try:
            while True:
                outcomes.append(Outcome(receiver.recv()))
        except EOFError:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if len(outcomes) < len(functions):
            outcomes.append(Outcome(death=_cause(status)))
    return outcomes


def _serve(functions, sender):
    try:
        _limit_memory()
        for function in functions:
            signal.alarm(_PATIENCE_SECONDS)  # With no handler, it ends even a loop in C++.
            sender.send(_error_of(function))
    finally:
        os._exit(1)


def _error_of(function):
    try:
        function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def _limit_memory():
    """A huge count that goes unchecked must not take the machine's memory."""
    (kibibytes,) = re.findall(r"VmData:\s+(\d+) kB", Path("/proc/self/status").read_text())
    limit = int(kibibytes) * 1024 + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _cause(status):
    if status == -signal.SIGALRM:
        return "hung"
    return f"crashed with {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
