"""Runs a program as a child that its caller cannot tell from the program itself."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Self

_FORWARDED = {
    signal.SIGALRM,
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
_HELD = _FORWARDED | {signal.SIGCHLD}
_PR_SET_PDEATHSIG = 1

# A signal from a terminal, `timeout` or a scheduler goes to the whole process group, and must not
# reach the program a second time through us. Nothing in a signal tells how it was addressed, so a
# third process in the group is asked whether it got the signal too.
_WITNESS = """
import os, signal
while number := os.read(0, 1):
    os.write(1, b"y" if signal.sigtimedwait(number, 0.05) else b"n")
"""


class Supervisor:
    """Holds signals back from the start of its `with` block, so that none is lost.

    Enter it before any thread is started: threads inherit the mask.
    """

    _mask: Iterable[int]

    def __enter__(self) -> Self:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HELD)
        return self

    def __exit__(self, *exception: object) -> None:
        while signal.sigtimedwait(_HELD, 0):  # These were meant for a program that has ended.
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        """Run a command to its end. The result is its exit code, or minus the fatal signal."""
        prctl = ctypes.CDLL(None).prctl

        def prepare() -> None:
            prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # SIGKILL passes through too.
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

        program = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
        with subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WITNESS],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as witness:
            while program.poll() is None:
                received = signal.sigtimedwait(_HELD, 1.0)
                if received is None or received.si_signo == signal.SIGCHLD:
                    continue
                to_group = _also_received(witness, received.si_signo)
                if not (to_group and os.getpgid(program.pid) == os.getpgrp()):
                    program.send_signal(received.si_signo)
        return program.returncode


def _also_received(witness: subprocess.Popen[bytes], number: int) -> bool:
    assert witness.stdin and witness.stdout
    try:
        witness.stdin.write(bytes([number]))
    except OSError:
        return False
    return witness.stdout.read(1) == b"y"


def end_like(status: int) -> int:
    """Die of the signal that killed the program, or return the code to exit with."""
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the program's.
    with suppress(OSError):
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
    return 128 - status
