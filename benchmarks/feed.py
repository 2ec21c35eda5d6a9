"""Batches of 256 × 224 × 224 × 3 bytes: from processes, from memory, and in a simulation."""

import itertools
import statistics
import time
from unittest import mock

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.images import grain_batches, sustained, torch_batches
from benchmarks.timing import available, compare

SHAPE, WORKERS, STEP_SECONDS = (224, 224, 3), 2, 0.01


class Free:
    """Records that cost nothing to read."""

    def __init__(self, size=10**6):
        self.size, self.pixels = size, np.ones(SHAPE, np.uint8)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.pixels


def in_processes(data, size):
    key = jax.random.key(0)
    return jb.Loader(key, data, size, sharding="host", workers=WORKERS, processes=True)


def from_processes(size, options, report):
    def counting_cpu(name, batches):
        """All the threads of this process count. Those of the other contenders are idle."""
        for batch in batches:
            counts[name] += 1
            yield batch

    def contender(name, batches):
        timing = sustained(counting_cpu(name, batches), options.limit)

        def run():
            counts[name], began = 0, time.process_time()
            seconds = timing()
            cpu[name].append((time.process_time() - began) / counts[name])
            return seconds

        return run

    peers = {
        "Grain": lambda: grain_batches(Free(), True, size, WORKERS),
        "PyTorch": lambda: torch_batches(Free(), size, WORKERS, endless=True),
    }
    with in_processes(jb.Records(Free()), size) as loader:
        streams = {"jaxbatch": loader.stream()} | available(peers)
        counts, cpu = {}, {name: [] for name in streams}
        cost = compare({n: contender(n, s) for n, s in streams.items()}, options.rounds)
    cpu = {name: 1e3 * statistics.median(values[1:]) for name, values in cpu.items()}
    report.table(
        "Milliseconds a batch from two worker processes",
        ["", "In all", "Of the training process's CPU"],
        [[name, 1e3 * cost[name], cpu[name]] for name in streams],
    )
    for peer, target in ("Grain", 3), ("PyTorch", 1):
        speed = cost[peer] / cost["jaxbatch"] if peer in cost else None
        report.ratio(f"Free records in two processes: speed over {peer}", speed, at_least=target)
    report.ratio("The training process's CPU for a batch", cpu["jaxbatch"], at_most=3, unit=" ms")


def from_memory(images, size, options, report):
    rng = np.random.default_rng(0)
    epochs = (rng.permutation(len(images)).reshape(-1, size) for _ in itertools.count())
    loader = jb.Loader(jax.random.key(0), images, size, sharding="host")
    streams = {
        "jaxbatch": (batch for _ in itertools.count() for batch in loader),
        "`take` into fresh memory": (images.take(rows, 0) for table in epochs for rows in table),
    }
    cost = compare({n: sustained(s, options.limit / 2) for n, s in streams.items()}, options.rounds)
    report.per_batch('From an array in memory to `"host"`', cost)
    speed = cost["`take` into fresh memory"] / cost["jaxbatch"]
    report.ratio("An array in memory: speed over `take`", speed, at_least=1.6)


def beside_records(images, size, options, report):
    """What a large array beside `Records` adds to the workers, and what a long run adds to all."""
    import psutil

    def megabytes(processes):
        return sum(process.memory_full_info().pss for process in processes) / 1e6

    def start(name, data):
        def run():
            others, began = set(psutil.Process().children()), time.perf_counter()
            with in_processes(data, size) as loader:
                batches = loader.stream()
                next(batches)
                seconds = time.perf_counter() - began
                list(map(len, itertools.islice(batches, 20)))
                workers = set(psutil.Process().children()) - others
                private[name] = sum(worker.memory_full_info().uss for worker in workers)
            return seconds

        return run

    labels, private = jb.Records(range(len(images))), {}
    cases = {"alone": {"label": labels}, "beside": {"label": labels, "image": images}}
    cost = compare({n: start(n, data) for n, data in cases.items()}, min(options.rounds, 5))
    label = f"An array of {images.nbytes / 1e9:.1f} GB beside `Records`"
    report.ratio(f"{label}: time to the first batch", cost["beside"] / cost["alone"], at_most=1.1)
    report.ratio(f"{label}: the workers' memory", private["beside"] / private["alone"], at_most=1.1)

    steps, sizes = max(20, int(1000 * options.scale)), []
    others = set(psutil.Process().children())
    with in_processes({"record": jb.Records(Free(len(images))), "image": images}, size) as loader:
        for step, _ in enumerate(loader.stream(steps)):
            if step % (steps // 20) == 0:
                processes = {psutil.Process(), *psutil.Process().children()} - others
                sizes.append(megabytes(processes) - images.nbytes / 1e6)
    growth = max(sizes[-5:]) / max(sizes[:5])
    report.ratio(
        f"Memory of all processes, late in {steps:,} batches over early", growth, at_most=1.1
    )


def simulated(images, size, options, report):
    """No accelerator takes part. The feed has an accelerator's settings, and the step sleeps."""

    def waiting(sharding):
        data = {"image": images, "label": np.arange(len(images), dtype=np.int32)}
        batches = jb.Loader(jax.random.key(0), data, size, sharding=sharding).stream()

        def run():
            began, asleep = time.perf_counter(), 0.0
            for _ in itertools.islice(batches, max(5, int(200 * options.limit))):
                before = time.perf_counter()
                time.sleep(STEP_SECONDS)
                asleep += time.perf_counter() - before
            return 100 * (1 - asleep / (time.perf_counter() - began))

        return run

    rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), jax.P("data"))
    with mock.patch("jaxbatch._feed.tuning.step_runs_on_cpu", lambda _: False):
        shares = compare({"": waiting(None), ", on a mesh": waiting(rows)}, options.rounds)
    for where, share in shares.items():
        report.ratio(f"A simulated step of 10 ms{where}: waiting", share, at_most=2, unit="%")


def run(options, report):
    size = max(8, int(256 * options.scale))
    images = np.ones((32 * size, *SHAPE), np.uint8)
    simulated(images, size, options, report)
    from_memory(images, size, options, report)
    beside_records(images, size, options, report)
    from_processes(size, options, report)
