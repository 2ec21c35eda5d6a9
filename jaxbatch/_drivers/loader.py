"""The stateful wrapper. Its only state is a position."""

import contextlib
import copy
import functools
import itertools
import json
import weakref
from collections.abc import Awaitable, Generator, Iterator
from typing import Any, Self

import jax

from jaxbatch import _checks
from jaxbatch._arrays import PyTree
from jaxbatch._drivers import state as saved
from jaxbatch._drivers.assembly import Assembler
from jaxbatch._drivers.background import one_ahead
from jaxbatch._drivers.feed import block_length, read_ahead
from jaxbatch._drivers.programs import Transform
from jaxbatch._drivers.progress import Bar, bar_class
from jaxbatch._drivers.schedule import Schedule, epoch_of
from jaxbatch._placement.agreement import check_agreement
from jaxbatch._sources.dataset import Dataset
from jaxbatch.samplers import Sampler
from jaxbatch.samplers._epochs import Remainder

_MOST_BATCHES_IN_A_BLOCK = 32
_STATE_FILE = "loader.json"


class Loader:
    """Batches for a Python loop, as JAX arrays, prepared ahead of use.

    `for batch in loader` is one epoch, in a new order each time. A `for` that begins mid-epoch
    skips to the next one, unless the position was just set by `start=` or `set_state`.

    Args:
        key: A JAX key, or `None` for the rows in order.
        data: The dataset.
        sampler: A sampler, or a batch size.
        remainder: With a batch size: `"drop"`, `"pad"`, `"keep"` or `"wrap"`.
        sharding: Where batches go, as for `shard`.
        transform: `transform(key, example) -> example`, mapped over each batch on the device.
        start: The step to begin at.
        prefetch: How many blocks to read ahead. A block is one batch, or a few MiB of small
            ones. With 0 there is no thread, and nothing is read before it is needed.
        workers: How many threads read; one by default. It does not change the order.
        progress: Whether to show a bar. It needs the `progress` extra.

    Examples:
        >>> loader = jb.Loader(None, np.arange(6), 3)
        >>> [batch.tolist() for batch in loader]
        [[0, 1, 2], [3, 4, 5]]
        >>> loader.step, loader.epoch
        (2, 1)
    """

    def __init__(
        self,
        key: jax.Array | None,
        data: PyTree,
        sampler: Sampler | int,
        *,
        remainder: Remainder | None = None,
        sharding: Any = None,
        transform: Transform | None = None,
        start: int = 0,
        prefetch: int = 2,
        workers: int | None = None,
        progress: bool = False,
    ) -> None:
        dataset = Dataset(data)
        self._schedule = schedule = Schedule(key, dataset, sampler, remainder)
        if schedule.is_traced() or dataset.is_traced():
            raise TypeError("A Loader has state, so it cannot be traced. Use scan or batch_at.")
        self._assembler = assembler = Assembler(dataset, sharding, transform, schedule.key)
        self._step = _checks.integer("start", start, low=0)
        self._prefetch = _checks.integer("prefetch", prefetch, low=0)
        self._workers = 1 if workers is None else _checks.integer("workers", workers, 0, 1024) or 1
        if self._workers > 1 and not self._prefetch:
            raise ValueError(
                f"prefetch=0 starts no thread, so workers={workers} needs prefetch=1 or more."
            )
        self._progress = progress and bar_class()

        if len({device.process_index for device in assembler.layout.devices}) > 1:
            shared = {
                "key": self._identity["key"],
                "size of the data": dataset.size,
                "sampler": saved.digest([*self._identity["sampler"].values(), schedule.forms]),
                "start": self._step,
            }
            check_agreement(shared, assembler.layout.devices)
        assembler.check_sizes(schedule)
        assembler.rehearse(schedule.forms[0], schedule.sampler.masked)
        dataset.check_values()

        self._empty_epochs = 0  # before the next batch, and still to be iterated over
        self._just_set = True
        self._reading: weakref.ref[Generator[PyTree, None, None]] | None = None
        self._restores = 0

    @property
    def step(self) -> int:
        """The step of the next batch, counted from the start of training."""
        return self._step

    @property
    def epoch(self) -> int:
        """The epoch that comes next, or that is under way."""
        return epoch_of(self._schedule.sampler, self._step) - self._empty_epochs

    def __len__(self) -> int:
        """The number of steps in the whole of `epoch`."""
        num_steps, epoch = self._schedule.sampler.num_steps, self.epoch
        return num_steps(epoch + 1) - num_steps(epoch)

    def __iter__(self) -> Iterator[PyTree]:
        sampler = self._schedule.sampler
        if not self._just_set and self._step != sampler.num_steps(self.epoch):
            self._move_to(self.epoch + 1)
        while True:
            epoch, restores = self.epoch, self._restores
            stop = sampler.num_steps(epoch + 1)
            skipped = epoch_of(sampler, stop) - (epoch + 1)
            if stop == self._step:
                self._empty_epochs = skipped
                return
            expected = yield from self._hand_out(stop, skipped)
            if self._restores != restores:
                continue
            if expected == stop:
                return
            if expected != self._step:
                raise RuntimeError(
                    f"Another loop moved this Loader from step {expected} to {self._step} in the "
                    "middle of this one. Use peek() to look at a batch, or a second Loader."
                )

    def stream(self, steps: int | None = None) -> Iterator[PyTree]:
        """Batches from the current step on, across epochs: `steps` of them, or for ever."""
        return self._stream(None if steps is None else _checks.integer("steps", steps, low=0))

    def _stream(self, left: int | None) -> Iterator[PyTree]:
        while left is None or left:
            start = self._step
            reached = yield from self._hand_out(None if left is None else start + left, 0)
            left = None if left is None else left - (reached - start)

    def peek(self) -> PyTree:
        """The next batch, without moving on. It is for initialising a model."""
        block = self._schedule.block(self._step, 1)
        return self._assembler.separate(block, self._assembler.read(block), 1)[0]

    def get_state(self) -> dict[str, Any]:
        """The position, as a small JSON-able dict. It has a digest of the key, never the key."""
        position = {
            "version": saved.VERSION,
            "step": self._step,
            "empty_epochs": self._empty_epochs,
        }
        return position | copy.deepcopy(self._identity)

    def set_state(self, state: dict[str, Any]) -> None:
        """Go to a saved position. Loops that are open continue from there.

        A state that is damaged, newer than this release, or saved with another key, size of data
        or sampler is refused, and the loader stays as it was.
        """
        position = saved.position(state, self._schedule, self._identity)
        self.close()
        self._step, self._empty_epochs = position
        self._just_set = True
        self._restores += 1

    async def save(self, directory: Any) -> Awaitable[None]:
        """Lets `orbax.checkpoint.v1` save the loader beside a model."""
        text = json.dumps(self.get_state())

        async def write() -> None:
            path = await directory.await_creation()
            if jax.process_index() == 0:
                (path / _STATE_FILE).write_text(text)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        """Lets `orbax.checkpoint.v1` restore the loader in place."""

        async def read() -> None:
            self.set_state(json.loads((directory / _STATE_FILE).read_text()))

        return read()

    def close(self) -> None:
        """Stop background work. Asking for another batch starts it again."""
        reading, self._reading = self._reading and self._reading(), None
        if reading:
            reading.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Loader({self._schedule.sampler!r}, step={self._step})"

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        return saved.identity(self._schedule)

    def _move_to(self, epoch: int) -> None:
        self._step = self._schedule.sampler.num_steps(epoch)
        self._empty_epochs = epoch_of(self._schedule.sampler, self._step) - epoch

    def _hand_out(self, stop: int | None, empty_epochs: int) -> Generator[PyTree, None, int]:
        """Yield batches until `stop`, or until another loop takes over. Gives the step reached."""
        self.close()
        step = self._step
        with contextlib.closing(self._batches(step, stop)) as batches:
            self._reading = mine = weakref.ref(batches)
            for batch in batches:
                self._step = step = step + 1
                self._empty_epochs = empty_epochs if step == stop else 0
                self._just_set = False
                yield batch
                if self._reading is not mine:
                    break
        return step

    def _batches(self, start: int, stop: int | None) -> Generator[PyTree, None, None]:
        schedule, assembler = self._schedule, self._assembler
        # A transform is compiled once per batch in a block. One program also rounds it one way.
        most = 1 if assembler.transform else _MOST_BATCHES_IN_A_BLOCK
        per_run = schedule.sampler.steps_per_epoch if stop else None
        length = block_length(schedule, assembler, most, per_run or 2**62)
        # With many small batches to a dispatch, choosing their rows in NumPy is most of the cost.
        on_device = length > most // 2 > 0 and assembler.is_all_on_one_device()
        choose = schedule.device_blocks if on_device else schedule.blocks
        depth = self._prefetch if assembler.host else 0
        reads = read_ahead(assembler, choose(start, stop or 2**62, length), depth, self._workers)
        launched = (assembler.separate(block, read, length) for block, read in reads)
        batches = itertools.chain.from_iterable(one_ahead(launched) if self._prefetch else launched)
        with contextlib.closing(reads):
            if self._progress:
                yield from Bar(schedule.sampler, start, stop).count(batches)
            else:
                yield from batches
