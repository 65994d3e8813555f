"""Finding the armed processes of a job, or the reason why there are none."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cuda_monitor._errors import UnavailableError
from cuda_monitor.live.capture import channel

_ARMED = re.compile(rb'CUDA_MONITOR_RUN=[^\0]*"armed": true')


def armed_in(pid: int) -> dict[int, Path]:
    """The address of this process and of each descendant, of those that are armed."""
    if not is_alive(pid):
        raise UnavailableError(
            f"There is no process {pid}: it has ended, or the number is from another container."
            " Give the one that `ps` shows here."
        )
    found: dict[Path, tuple[int, Path]] = {}
    family, refused = _family(pid), []
    for member in family:
        try:
            for name, address in _addresses(member).items():
                # A child that native code has forked still has its parent's descriptors.
                found.setdefault(name, (member, address))
        except PermissionError:
            refused.append(member)
        except OSError:
            continue  # It has just ended.
    if found:
        return dict(found.values())
    if refused:
        raise UnavailableError(f"Process {refused[0]} {foreign(_owner(refused[0]))}")
    if _any_started_armed(family):
        raise UnavailableError(
            f"Process {pid} was started with --armed, but neither it nor a child has begun to use"
            " CUDA. Try again once one has. A program without Python is armed only while `run`"
            " lasts, so keep it in the foreground."
        )
    raise UnavailableError(
        f"Process {pid} is not armed, and neither are its children. Start it with"
        " `cuda-monitor run --armed`, or call cm.arm() in it."
    )


def foreign(user: int) -> str:
    """Why a process of this user is closed to us, in words that follow its name."""
    if user == os.geteuid():
        return (
            "hides its descriptors, as one does that has changed its user or group, or has"
            " privileges that this one lacks. Start it without those, or capture it with them."
        )
    return f"belongs to another user. Capture it as that user: sudo -u '#{user}' cuda-monitor ..."


def is_alive(pid: int) -> bool:
    """Whether there is such a process, and it has not ended."""
    return state(pid) not in ("", "Z", "X")


def state(pid: int) -> str:
    """The kernel's letter for a process, such as "T" for a stopped one, or "" if it is gone."""
    return "".join(_status(pid)[:1])


def _addresses(pid: int) -> dict[Path, Path]:
    """A process's socket or spool, by a name that only its forked children can share."""
    found = {}
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            target = descriptor.readlink()
            if target.name.startswith(channel.PREFIX):
                found[target] = descriptor
            elif target.match("spools/*/alive"):
                spool = Path(f"/proc/{pid}/root{target.parent}")
                if (spool / "wanted").exists():
                    found[target] = spool
    return found


def _status(pid: int) -> list[str]:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/stat").read_bytes()).rpartition(")")[2].split()
    except OSError:
        return []


def _family(pid: int) -> list[int]:
    """A process and its descendants, each after its parent."""
    children = defaultdict(list)
    for other in sorted(map(int, filter(str.isdecimal, os.listdir("/proc")))):
        if status := _status(other):
            children[int(status[1])].append(other)
    family = [pid]
    for member in family:
        family += children.pop(member, [])
    return family


def _owner(pid: int) -> int:
    """Its effective user. The files of a process that has changed user belong to root."""
    return int(Path(f"/proc/{pid}/status").read_bytes().split(b"\nUid:")[1].split()[1])


def _any_started_armed(pids: Iterable[int]) -> bool:
    for pid in pids:
        with suppress(OSError):
            if _ARMED.search(Path(f"/proc/{pid}/environ").read_bytes()):
                return True
    return False
