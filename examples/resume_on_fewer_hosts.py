"""Train in two processes, kill them, and go on in one from their Orbax checkpoint.

    python examples/resume_on_fewer_hosts.py

The processes run on this machine's CPU, and talk over loopback. The resumed run is compared with
one that was never interrupted.
"""

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time

import digits
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import jaxbatch as jb

CHECKPOINT_STEP, LAST_STEP = 30, 150


def set_up():
    """The state and the loader, on whatever devices there are."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    rows, everywhere = jax.NamedSharding(mesh, jax.P("data")), jax.NamedSharding(mesh, jax.P())
    state = jb.shard(digits.new_state(jax.random.key(1), optax.sgd(0.2, momentum=0.9)), everywhere)
    return state, jb.Loader(jax.random.key(2), digits.load()[0], 64, sharding=rows)


def train(state, loader, until):
    step = jax.jit(digits.train_step)
    for batch in loader.stream(until - loader.step):
        state, _ = jax.block_until_ready(step(state, batch))
    return state


def worker(directory, address, index):
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    state, loader = set_up()
    state = train(state, loader, CHECKPOINT_STEP)
    with ocp.CheckpointManager(directory) as manager:
        items = {
            "model": ocp.args.StandardSave(state),
            "loader": ocp.args.JsonSave(loader.get_state()),
        }
        manager.save(loader.step, args=ocp.args.Composite(**items))
    train(state, loader, 100_000)  # until it is killed


def run_and_kill_two_workers(directory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    with contextlib.ExitStack() as stack:
        workers = []
        for index in "01":
            command = [sys.executable, __file__, "--worker", directory, address, index]
            workers.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(workers[-1].kill)
        deadline = time.monotonic() + 150
        while not os.path.exists(os.path.join(directory, str(CHECKPOINT_STEP))):
            if time.monotonic() > deadline or any(w.poll() is not None for w in workers):
                sys.exit("The workers did not reach their checkpoint.")
            time.sleep(0.1)


def main():
    with tempfile.TemporaryDirectory() as directory:
        run_and_kill_two_workers(directory)
        state, loader = set_up()
        with ocp.CheckpointManager(directory) as manager:
            items = {"model": ocp.args.StandardRestore(state), "loader": ocp.args.JsonRestore()}
            restored = manager.restore(manager.latest_step(), args=ocp.args.Composite(**items))
    loader.set_state(restored["loader"])
    print(f"resumed in one process at step {loader.step}, in epoch {loader.epoch}")
    resumed = train(restored["model"], loader, LAST_STEP)

    straight = train(*set_up(), LAST_STEP)
    gaps = jax.tree.map(lambda a, b: abs(a - b).max(), resumed.params, straight.params)
    print(f"largest difference from an uninterrupted run: {max(jax.tree.leaves(gaps)):.1e}")
    print(f"accuracy: {digits.accuracy(resumed.params, digits.load()[1]):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    if given := parser.parse_args().worker:
        worker(given[0], given[1], int(given[2]))
    else:
        main()
