"""A program that ends while its loader is in a given state. It prints its workers' ids."""

import importlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import h5py  # noqa: F401, as Keras does: that alone must not delay exit
import numpy as np
import psutil

import jaxbatch as jb
import tests.ctrl_c  # noqa: F401

state, ending, folder, url = sys.argv[1:]
STUCK = Path(folder, "stuck")  # whoever is stuck, here or in the server, makes this file


def stuck(_, row):
    if row:
        STUCK.touch()
        threading.Event().wait()
    return row


def until_stuck():
    while not STUCK.exists():
        time.sleep(0.01)
    print(*(child.pid for child in psutil.Process().children()), flush=True)


def remote(kind):
    if kind == "parquet":
        return jb.datasets.load_parquet(f"{url}/x.parquet")["x"]
    if kind == "tensorstore":
        spec = {"driver": "zarr3", "kvstore": f"{url}/x.zarr"}
        return importlib.import_module("tensorstore").open(spec).result()
    array = importlib.import_module("zarr").open_array(f"{url}/x.zarr", mode="r")
    return importlib.import_module("dask.array").from_zarr(array) if kind == "dask" else array


def interrupt():
    until_stuck()
    for _ in range(ending.count("ctrl-c")):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.5)


def open_loop():
    """Gives the loader and its batches, once the state is near."""
    kind, *options = state.split()
    options = {
        "processes": {"processes": True, "workers": 2},
        "threads": {"workers": 3},
        "inline": {"prefetch": 0},
    }.get(options[0] if options else None, {})
    if kind in ("idle", "unused", "finished"):
        loader = jb.Loader(None, jb.Records(range(4)), 1, **options)
        batches = loader.stream()
        if kind != "unused":
            next(batches) if kind == "idle" else list(loader)
        STUCK.touch()
        return loader, batches
    if kind == "starting":
        loader = jb.Loader(None, jb.Records(range(1, 5), map=stuck), 1, **options)
        threading.Timer(0.05, STUCK.touch).start()
        return loader, loader.stream()
    data = jb.Records(range(99), map=stuck) if kind == "records" else remote(kind)
    loader = jb.Loader(None, data, 1 if kind == "records" else 2, **options)
    next(batches := loader.stream())
    return loader, batches


if "ctrl-c" in ending:
    threading.Thread(target=interrupt, daemon=True).start()
if state == "footer":
    jb.datasets.load_parquet(f"{url}/x.parquet")
elif state == "take":
    jb.take(remote("parquet"), np.arange(0, 4000, 100))
elif state == "scan processes":
    jb.scan(lambda c, b: (c, b), 0, None, jb.Records(range(9), map=stuck), 1, processes=True)
elif state == "compat processes":
    list(jb.compat.NumpyLoader(jb.Records(range(9), map=stuck), num_workers=2, processes=True))
loader, batches = open_loop()
if "ctrl-c" in ending:
    list(batches)
until_stuck()
if ending == "close":
    loader.close()
if ending == "raise":
    raise ZeroDivisionError
