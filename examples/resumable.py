"""The training loop of `fine_tuning.py`. It can be killed at any moment."""

import json
import os
import signal
import zlib
from pathlib import Path

import jax
import numpy as np
from flax import serialization


def add_arguments(parser, steps):
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    parser.add_argument("--kill-at", type=int, help="die at this step, as a pre-empted job does")


def train(step, state, loader, args):
    """Run `state, loss = step(state, batch)` up to `args.steps`, saving every ten steps."""
    if args.checkpoint and args.checkpoint.exists():
        saved = serialization.msgpack_restore(args.checkpoint.read_bytes())
        state = serialization.from_state_dict(state, saved["model"])
        loader.set_state(json.loads(saved["loader"]))
        print(f"resumed at step {loader.step} on {jax.device_count()} devices")
    for batch in loader.stream(args.steps - loader.step):
        state, loss = step(state, batch)
        if loader.step == args.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if loader.step % 10 == 0:
            checksum = zlib.crc32(b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(batch)))
            print(f"step {loader.step}: batch {checksum:08x}, loss {loss:.3f}", flush=True)
            if args.checkpoint:
                save(args.checkpoint, state, loader)
    return state


def save(path, state, loader):
    saved = {"model": serialization.to_state_dict(state), "loader": json.dumps(loader.get_state())}
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(serialization.msgpack_serialize(jax.device_get(saved)))
    partial.replace(path)
