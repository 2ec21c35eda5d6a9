"""Which leaves of chunked data a run caches, for how long, and what it is warned of."""

import warnings

import numpy as np

from jaxbatch._data.dataset import Dataset
from jaxbatch._pipeline.plan import Plan
from jaxbatch._pipeline.read import Caching
from jaxbatch._sources.interface import ChunkCache, Chunking, LeafCache
from jaxbatch._sources.interface.cache import KEPT_WHOLE, by_table
from jaxbatch.samplers._chunks import lane_bytes, warn_of_heavy_lanes
from jaxbatch.samplers._protocol import Stream

_SMALL_LEAF = 2**27


def plan_caching(plan: Plan, dataset: Dataset) -> Caching | None:
    """Choose one of three ways to read each leaf that is stored in chunks.

    1. Keep it whole. That is for a leaf whose chunks the order comes back to all through the epoch:
       under a shuffle; if its rows reach into the chunks of other lanes; or if it is small and the
       lanes follow another leaf's chunks. The smallest go first, until `KEPT_WHOLE` is used.
    2. Keep each chunk while a lane reads it, under `Chunks` or in order.
    3. Keep nothing. That is right if a chunk holds about one row, and otherwise gets a warning.
    """
    specs = {i: source.spec for i, source in enumerate(dataset.sources)}
    stored = {i: x.chunks.with_all_columns() for i, x in specs.items() if x.chunks}
    if not stored:
        return None
    n, chunkings = dataset.size, list(stored.values())
    streams = plan.sampler._streams(plan.key.keyed)
    laned = [stream for stream in streams if stream.lanes]
    for stream in laned:
        if stream.chunk_rows and not stream.was_weighed and plan.key.keyed:
            warn_of_heavy_lanes(stream, chunkings, n)

    largest = max(chunkings, key=lambda chunks: chunks.total_bytes)
    has_several_lanes = any(stream.lanes != 1 for stream in laned)
    kept, room, most_reread = {}, KEPT_WHOLE, None
    for i, chunks in sorted(stored.items(), key=lambda item: item[1].total_bytes):
        is_shuffled = chunks.edges is None or any(_jumps(x, chunks.edges) for x in streams)
        is_reread = is_shuffled and _times_over(chunks, n) >= 2
        is_cut_up = has_several_lanes and not _nests(chunks, largest)
        is_revisited = is_reread or (is_shuffled and bool(laned))
        is_revisited |= chunks.is_shared and (is_shuffled or has_several_lanes)
        is_revisited |= is_cut_up and chunks.total_bytes <= _SMALL_LEAF
        if is_revisited and chunks.total_bytes <= room:
            kept[i], room = True, room - chunks.total_bytes
            continue
        most_reread = i if is_reread else most_reread
        fits = chunks.chunk_bytes <= KEPT_WHOLE or any(stream.chunk_rows for stream in laned)
        if laned and chunks.edges is not None and fits:
            kept[i] = False
    if most_reread is not None:
        chunks = stored[most_reread]
        rising = "" if chunks.edges is not None else ", on a view whose rows are in rising order"
        warnings.warn(
            f"{dataset.names[most_reread]} is stored in chunks, and its "
            f"{chunks.total_bytes / 2**30:,.1f} GiB are too many to cache, so a full shuffle "
            f"reads it about {_times_over(chunks, n):,.0f} times over in an epoch. Use "
            f"jaxbatch.Chunks(data, batch_size){rising}.",
            stacklevel=4,
        )
    lanes = sum(stream.lanes or 0 for stream in laned)
    lifetime = max((max(s.chunk_rows, 2) * (s.lanes or 0) / s.share for s in laned), default=0)
    need = sum(lane_bytes(stream, chunkings, n) for stream in laned)
    cache = ChunkCache(lanes, lifetime, max(4 * need, KEPT_WHOLE))
    columns = {way: by_table(stored[i] for i in kept if kept[i] == way) for way in (True, False)}
    return Caching(
        cache,
        {i: LeafCache(cache, way, stored[i].is_shared, columns[way]) for i, way in kept.items()},
    )


def _jumps(stream: Stream, edges: np.ndarray) -> bool:
    """Whether a stream is a shuffle of several chunks, or of the whole leaf."""
    inside = (edges > stream.start) & (edges < stream.start + stream.size)
    return not stream.lanes and (bool(inside.any()) or stream.size == edges[-1])


def _times_over(chunks: Chunking, n: int) -> float:
    """How often an epoch reads the leaf, if every row opens a chunk of its own."""
    return n * chunks.chunk_bytes / max(chunks.total_bytes, 1)


def _nests(chunks: Chunking, outer: Chunking) -> bool:
    """Whether each of its chunks lies inside one of `outer`."""
    if chunks.edges is None or outer.edges is None:
        return False
    return bool(np.isin(outer.edges, chunks.edges).all())
