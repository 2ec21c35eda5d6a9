"""Which leaves of chunked data a run caches, for how long, and what it is warned of."""

import warnings

import numpy as np

from jaxbatch._data.dataset import Dataset
from jaxbatch._pipeline.plan import Plan
from jaxbatch._pipeline.read import Caching
from jaxbatch._sources.interface.cache import ChunkCache
from jaxbatch._sources.interface.source import Chunking
from jaxbatch.samplers._chunks import lane_bytes, warn_of_heavy_lanes
from jaxbatch.samplers._protocol import Stream

KEPT_WHOLE = 2**30
"""The most bytes that are kept decoded for a whole run, as a full shuffle needs."""
_ODD_ONE = 2**27  # a leaf up to this size is kept whole if lanes would cut its chunks up


def plan_caching(plan: Plan, dataset: Dataset) -> Caching | None:
    stored = {i: x.spec.chunks for i, x in enumerate(dataset.sources) if x.spec.chunks}
    if not stored:
        return None
    n, chunkings = dataset.size, list(stored.values())
    streams = plan.sampler._streams(plan.key.keyed)
    laned = [stream for stream in streams if stream.lanes]
    main = max(chunkings, key=lambda chunks: chunks.total_bytes)
    for stream in laned:
        if stream.chunk_rows and not stream.was_weighed and plan.key.keyed:
            warn_of_heavy_lanes(stream, chunkings, n)

    leaves, room, hurt = {}, KEPT_WHOLE, []
    for i, chunks in sorted(stored.items(), key=lambda item: item[1].total_bytes):
        is_shuffled = chunks.edges is None or any(
            _jumps(stream, chunks.edges) for stream in streams
        )
        if is_shuffled and _times_over(chunks, n) < 2 and not laned:
            continue  # a row is its own chunk, or nearly
        is_cut_up = any(stream.lanes != 1 for stream in laned) and not _nests(chunks, main)
        if (
            is_shuffled or (is_cut_up and chunks.total_bytes <= _ODD_ONE)
        ) and chunks.total_bytes <= room:
            leaves[i], room = True, room - chunks.total_bytes
            continue
        if is_shuffled and _times_over(chunks, n) >= 2:
            hurt.append(i)
        if (
            laned
            and chunks.edges is not None
            and (chunks.chunk_bytes <= KEPT_WHOLE or any(s.chunk_rows for s in laned))
        ):
            leaves[i] = False
    if hurt:
        chunks = stored[hurt[-1]]
        rising = "" if chunks.edges is not None else ", on a view whose rows are in rising order"
        warnings.warn(
            f"{dataset.names[hurt[-1]]} is stored in chunks, and its "
            f"{chunks.total_bytes / 2**30:,.1f} GiB are too many to cache, so a full shuffle "
            f"reads it about {_times_over(chunks, n):,.0f} times over in an epoch. Use "
            f"jaxbatch.Chunks(data, batch_size){rising}.",
            stacklevel=4,
        )
    lanes = sum(stream.lanes or 0 for stream in laned)
    lifetime = max((max(s.chunk_rows, 2) * (s.lanes or 0) / s.share for s in laned), default=0)
    need = sum(lane_bytes(stream, chunkings, n) for stream in laned)
    return Caching(ChunkCache(lanes, lifetime, max(4 * need, KEPT_WHOLE)), leaves)


def _jumps(stream: Stream, edges: np.ndarray) -> bool:
    """Whether a stream goes back and forth between chunks. In a whole dataset, one is enough."""
    inside = (edges > stream.start) & (edges < stream.start + stream.size)
    return not stream.lanes and (bool(inside.any()) or stream.size == edges[-1])


def _times_over(chunks: Chunking, n: int) -> float:
    """Each row opens a chunk."""
    return n * chunks.chunk_bytes / max(chunks.total_bytes, 1)


def _nests(chunks: Chunking, main: Chunking) -> bool:
    return (
        chunks.edges is not None
        and main.edges is not None
        and bool(np.isin(main.edges, chunks.edges).all())
    )
