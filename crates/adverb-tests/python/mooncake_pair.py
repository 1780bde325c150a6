"""Writes and reads a peer's memory through Mooncake's transfer engine, and checks every byte.

usage: mooncake_pair.py PROTOCOL [LAUNCHER...]

The peer is this program again, started through LAUNCHER, such as `adverb on node2`.
"""

import random
import subprocess
import sys

from mooncake.engine import TransferEngine

SIZE = 8 << 20


def own_address():
    return subprocess.check_output(["hostname", "-I"], text=True).split()[0]


def start(protocol):
    """Returns an engine, its name, and the address of a registered buffer."""
    engine, host = TransferEngine(), own_address()
    assert engine.initialize(host, "P2PHANDSHAKE", protocol, "") == 0
    return engine, f"{host}:{engine.get_rpc_port()}", engine.allocate_managed_buffer(SIZE)


def pattern(seed):
    return random.Random(seed).randbytes(SIZE)


def target(protocol):
    engine, name, buffer = start(protocol)
    engine.write_bytes_to_buffer(buffer, pattern(1), SIZE)
    print(name, buffer, flush=True)
    sys.stdin.read()
    assert engine.read_bytes_from_buffer(buffer, SIZE) == pattern(2)


def initiator(protocol, *launcher):
    command = [*launcher, sys.executable, __file__, protocol, "--target"]
    peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    name, remote = peer.stdout.readline().split()
    engine, _, buffer = start(protocol)
    assert engine.transfer_sync_read(name, buffer, int(remote), SIZE) == 0
    assert engine.read_bytes_from_buffer(buffer, SIZE) == pattern(1)
    engine.write_bytes_to_buffer(buffer, pattern(2), SIZE)
    assert engine.transfer_sync_write(name, buffer, int(remote), SIZE) == 0
    peer.stdin.close()
    assert peer.wait() == 0
    print("both buffers hold the right bytes")


if sys.argv[2:] == ["--target"]:
    target(sys.argv[1])
else:
    initiator(*sys.argv[1:])
