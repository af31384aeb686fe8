"""The environment of the subprocesses in a distributed test."""

import os
import socket
from pathlib import Path


def make_job_environment():
    """Return this process's environment with a free loopback port for gloo, and with `tests` importable."""
    with socket.socket() as free_socket:
        free_socket.bind(("127.0.0.1", 0))
        port = free_socket.getsockname()[1]
    return os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
