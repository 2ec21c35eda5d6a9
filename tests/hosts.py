"""Two real JAX processes on loopback."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import jax


def run_two(module, *given, devices):
    """Run a module as both hosts, and give the JSON that each printed last."""
    from tests.helpers import run_python  # which starts a backend, as a host must not before `join`

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def run(index):
        arguments = "-m", module, port, index, *given
        result = run_python(*arguments, timeout=400, JAX_NUM_CPU_DEVICES=str(devices))
        return json.loads(result.stdout.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


def join():
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(sys.argv[2]),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
