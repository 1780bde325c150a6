"""What a test can do with its fabric: count the traffic, and inject failures."""

import ctypes
import json
import os
import shutil
import subprocess
import sysconfig
from contextlib import ExitStack

NO_FAULTS = "loss=0"


class AdverbError(Exception):
    """The `adverb` program is missing, or has refused a command."""


def program() -> str:
    """The path of `adverb`: the one beside this Python, or else the one on PATH."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    found = shutil.which("adverb", path=path)
    if found is None:
        raise AdverbError("the adverb program is not on PATH")
    return found


def ask(*arguments: str) -> str:
    """Runs `adverb ARGUMENTS`, and returns its output."""
    result = subprocess.run([program(), *arguments], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise AdverbError(result.stderr.strip())
    return result.stdout


def _received_bytes() -> int:
    ports = json.loads(ask("stat", "--json"))["ports"]
    return sum(int(port["received_bytes"]) for port in ports)


class Fabric:
    """The `adverb` fixture. It covers the test's own process, and every process that it starts."""

    def __init__(self) -> None:
        self.nic = os.environ["ADVERB_NIC"]
        """The NIC that this run has, as `--adverb-nic` names it."""
        self._bytes_at_start = _received_bytes()
        self._undo = ExitStack()

    @property
    def bytes(self) -> int:
        """The payload that has crossed the NIC since the test began."""
        return _received_bytes() - self._bytes_at_start

    def inject(self, event: str, *arguments: str) -> None:
        """Runs `adverb inject EVENT ARGUMENTS`. Ports and faults are restored after the test."""
        event = event.strip().lower()
        if event == "fault":
            self._open_devices()
        ask("inject", event, *arguments)
        if event == "port-down":
            self._undo.callback(ask, "inject", "port-up")
        elif event == "fault":
            self._undo.callback(_set_faults, os.environ["ADVERB_FAULT"])

    def fault(self, spec: str) -> None:
        """Gives the faults of `--fault SPEC` to this process and its children, also later ones."""
        self.inject("fault", spec)
        os.environ["ADVERB_FAULT"] = spec

    def close(self) -> None:
        """Undoes what the test has injected."""
        self._undo.close()

    def _open_devices(self) -> None:
        """Keeps each device open until the test ends: only then does a process get injections."""
        verbs = ctypes.CDLL("libibverbs.so.1")
        verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
        verbs.ibv_open_device.restype = ctypes.c_void_p
        count = ctypes.c_int()
        devices = verbs.ibv_get_device_list(ctypes.byref(count))
        self._undo.callback(verbs.ibv_free_device_list, devices)
        for device in devices[: count.value]:
            if context := verbs.ibv_open_device(ctypes.c_void_p(device)):
                self._undo.callback(verbs.ibv_close_device, ctypes.c_void_p(context))


def _set_faults(spec: str) -> None:
    os.environ["ADVERB_FAULT"] = spec
    ask("inject", "fault", spec)
