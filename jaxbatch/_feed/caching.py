"""Which leaves of chunked data a run caches, for how long, and what it is warned of."""

import collections
import warnings
from collections.abc import Hashable

import jax
import numpy as np

from jaxbatch._core.arrays import offsets_of
from jaxbatch._data.dataset import Dataset
from jaxbatch._feed.plan import Plan
from jaxbatch._reading.cache import DECODED_BYTES, ChunkCache, Eviction, room_for_whole_leaves
from jaxbatch._reading.source import Source
from jaxbatch._reading.spans import Extents, Spans, spans_of
from jaxbatch._reading.spec import Chunking
from jaxbatch.samplers._chunks import lane_bytes, warn_of_heavy_lanes
from jaxbatch.samplers._protocol import Stream

_SMALL_LEAF = 2**27


def choose_cache(plan: Plan, dataset: Dataset) -> ChunkCache | None:
    """Choose one of three ways to read each leaf that is stored in chunks.

    1. Keep it whole. That is for a leaf whose chunks the order comes back to all through the epoch,
       as it does under a shuffle. The smallest go first, for as long as there is memory.
    2. Keep each chunk while a lane reads it, under `Chunks` or in order.
    3. Keep nothing. That is right if a chunk holds about one row, and otherwise gets a warning.

    A remote leaf with no chunks of its own is read in the second way, by the chunks of `Chunks`.
    """
    stored = {}
    remote = {}
    for i, source in enumerate(dataset.sources):
        if source.spec.chunks:
            stored[i] = source.spec.chunks.with_all_columns()
        if source.spec.place == "remote":
            remote[i] = source
    if not stored and not remote:
        return None

    streams = plan.sampler._streams(plan.key.keyed)
    spans = _chunk_spans(streams)
    extents = {i: _extents(source, spans) for i, source in remote.items()}
    followed = {}
    for i in remote:
        if extents[i] and i not in stored:
            followed[i] = _as_chunks(extents[i], spans, dataset.size)
    stored = {i: x for i, x in stored.items() if not x.allows_single_rows or _follows(streams, x)}
    chunkings = stored | followed
    if not chunkings:
        return None

    every_chunking = list(chunkings.values())
    laned = [stream for stream in streams if stream.lanes]
    for stream in laned:
        if stream.chunk_rows and not stream.is_memory_checked and plan.key.keyed:
            warn_of_heavy_lanes(stream, every_chunking, dataset.size)
    largest = max(every_chunking, key=lambda chunks: chunks.total_bytes)
    is_kept_whole = dict.fromkeys(followed, False) | _choose_ways(dataset, streams, stored, largest)

    lanes = sum(stream.lanes or 0 for stream in laned)
    lifetime = max(map(_lifetime, laned), default=0)
    needed_bytes = sum(lane_bytes(stream, every_chunking, dataset.size) for stream in laned)
    return ChunkCache(
        {i: chunkings[i] for i in is_kept_whole},
        kept_whole={i for i, is_whole in is_kept_whole.items() if is_whole},
        eviction=Eviction(lanes, lifetime, most_bytes=max(4 * needed_bytes, DECODED_BYTES)),
        is_in_order=not plan.key.keyed and len(laned) == len(streams),
        extents=extents,
    )


def _choose_ways(
    dataset: Dataset, streams: list[Stream], stored: dict[int, Chunking], largest: Chunking
) -> dict[int, bool]:
    """Return the leaves that are cached, and for each whether it is kept whole."""
    laned = [stream for stream in streams if stream.lanes]
    has_several_lanes = any(stream.lanes != 1 for stream in laned)
    # The other processes of a job may be on this machine, and want as much.
    most_bytes = room_for_whole_leaves(jax.process_count())
    is_kept_whole = {}
    used_bytes = 0
    most_reread = None
    for i, chunks in sorted(stored.items(), key=lambda item: item[1].total_bytes):
        is_shuffled = chunks.edges is None or any(_jumps(x, chunks.edges) for x in streams)
        is_reread = is_shuffled and _times_over(chunks, dataset.size) >= 2
        # These leaves are read only a few times over, which is worth less memory.
        is_partly_shuffled = is_shuffled and bool(laned)
        reaches_into_others = chunks.is_shared and (is_shuffled or has_several_lanes)
        is_cut_up = has_several_lanes and not _nests(chunks, largest)
        if is_reread:
            room = most_bytes - used_bytes
        elif is_partly_shuffled or reaches_into_others:
            room = min(most_bytes, DECODED_BYTES) - used_bytes
        elif is_cut_up:
            room = min(min(most_bytes, DECODED_BYTES) - used_bytes, _SMALL_LEAF)
        else:
            room = -1

        if chunks.total_bytes <= room:
            is_kept_whole[i] = True
            used_bytes += chunks.total_bytes
            continue
        if is_reread:
            most_reread = i
        fits = chunks.chunk_bytes <= DECODED_BYTES or any(stream.chunk_rows for stream in laned)
        if laned and chunks.edges is not None and fits:
            is_kept_whole[i] = False
    if most_reread is not None:
        _warn_of_rereading(dataset.names[most_reread], stored[most_reread], dataset.size)
    return is_kept_whole


def _warn_of_rereading(name: str, chunks: Chunking, size: int) -> None:
    fix = "Use jaxbatch.Chunks(data, batch_size)"
    if chunks.edges is None:
        fix += ", on a view whose rows are in rising order, as split(..., sort=True) gives"
    warnings.warn(
        f"{name} is stored in chunks, and its {chunks.total_bytes / 2**30:,.1f} GiB are too many "
        f"to cache, so a full shuffle reads it about {_times_over(chunks, size):,.0f} times over "
        f"in an epoch. {fix}.",
        stacklevel=6,
    )


def _lifetime(stream: Stream) -> float:
    """Return how many rows of the whole data are read while a lane goes through one chunk."""
    return max(max(stream.chunk_rows, 2) * (stream.lanes or 0), stream.rows_at_once) / stream.share


def _chunk_spans(streams: list[Stream]) -> Spans:
    """Return the chunks that lanes shuffle, in order."""
    spans = [
        spans_of(stream.start + offsets_of(stream.chunks)[:-1], stream.chunks, 0)
        for stream in streams
        if stream.chunks is not None
    ]
    return np.concatenate([np.zeros((0, 3), np.int64), *spans])


def _extents(source: Source, spans: Spans) -> dict[Hashable, Extents]:
    by_source = collections.defaultdict[Hashable, list[Extents]](list)
    if not len(spans):
        return {}
    for extents in source.extents(spans):
        if len(extents.starts):
            by_source[extents.source].append(extents)
    return {remote: Extents.merged(some) for remote, some in by_source.items()}


def _as_chunks(extents: dict[Hashable, Extents], spans: Spans, n: int) -> Chunking:
    sizes = np.concatenate([each.nbytes for each in extents.values()])
    return Chunking(np.union1d(spans[:, 0], [0, n]), int(sizes.sum()), int(sizes.max()))


def _follows(streams: list[Stream], chunks: Chunking) -> bool:
    """Return whether every stream shuffles whole chunks of these, so that it pays to read them."""
    if chunks.edges is None or any(stream.chunks is None for stream in streams):
        return False
    return bool(np.isin(_chunk_spans(streams)[:, 0], chunks.edges).all())


def _jumps(stream: Stream, edges: np.ndarray) -> bool:
    """Return whether a stream is a shuffle of several chunks, or of the whole leaf."""
    inside = (edges > stream.start) & (edges < stream.start + stream.size)
    return not stream.lanes and (bool(inside.any()) or stream.size == edges[-1])


def _times_over(chunks: Chunking, n: int) -> float:
    """Return how often an epoch reads the leaf, if every row opens a chunk of its own."""
    return n * chunks.chunk_bytes / max(chunks.total_bytes, 1)


def _nests(chunks: Chunking, outer: Chunking) -> bool:
    """Return whether each of its chunks lies inside one of `outer`."""
    if chunks.edges is None or outer.edges is None:
        return False
    return bool(np.isin(outer.edges, chunks.edges).all())
