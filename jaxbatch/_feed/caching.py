"""Which leaves of chunked data a run caches, for how long, and what it is warned of."""

import collections
import warnings
from collections.abc import Hashable

import numpy as np

from jaxbatch._core.arrays import offsets_of
from jaxbatch._data.dataset import Dataset
from jaxbatch._feed.plan import Plan
from jaxbatch._feed.read import Caching
from jaxbatch._sources.interface import ChunkCache, Chunking, Extents, LeafCache, Source
from jaxbatch._sources.interface.cache import KEPT_WHOLE, by_table
from jaxbatch._sources.interface.spans import Spans, spans_of
from jaxbatch.samplers._chunks import lane_bytes, warn_of_heavy_lanes
from jaxbatch.samplers._protocol import Stream

_SMALL_LEAF = 2**27
_RISING = ", on a view whose rows are in rising order, as split(..., sort=True) gives"


def plan_caching(plan: Plan, dataset: Dataset) -> Caching | None:
    """Choose one of three ways to read each leaf that is stored in chunks.

    1. Keep it whole. That is for a leaf whose chunks the order comes back to all through the epoch:
       under a shuffle; if its rows reach into the chunks of other lanes; or if it is small and the
       lanes follow another leaf's chunks. The smallest go first, until `KEPT_WHOLE` is used.
    2. Keep each chunk while a lane reads it, under `Chunks` or in order.
    3. Keep nothing. That is right if a chunk holds about one row, and otherwise gets a warning.

    A remote leaf with no chunks of its own is read in the second way, by the chunks of `Chunks`.
    """
    specs = {i: source.spec for i, source in enumerate(dataset.sources)}
    stored = {i: x.chunks.with_all_columns() for i, x in specs.items() if x.chunks}
    remote = {
        i: x for i, x in enumerate(dataset.sources) if any(s.spec.is_remote for s in x.stores())
    }
    if not stored and not remote:
        return None
    n, streams = dataset.size, plan.sampler._streams(plan.key.keyed)
    spans = _chunk_spans(streams)
    extents = {i: found for i, source in remote.items() if (found := _extents(source, spans))}
    followed = {i: _as_chunks(x, spans, n) for i, x in extents.items() if i not in stored}
    stored = {i: x for i, x in stored.items() if not x.is_optional or _follows(streams, x)}
    if not (chunkings := [*stored.values(), *followed.values()]):
        return None
    laned = [stream for stream in streams if stream.lanes]
    for stream in laned:
        if stream.chunk_rows and not stream.was_weighed and plan.key.keyed:
            warn_of_heavy_lanes(stream, chunkings, n)

    largest = max(chunkings, key=lambda chunks: chunks.total_bytes)
    has_several_lanes = any(stream.lanes != 1 for stream in laned)
    kept, room, most_reread = dict.fromkeys(followed, False), KEPT_WHOLE, None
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
        rising = _RISING if chunks.edges is None else ""
        warnings.warn(
            f"{dataset.names[most_reread]} is stored in chunks, and its "
            f"{chunks.total_bytes / 2**30:,.1f} GiB are too many to cache, so a full shuffle "
            f"reads it about {_times_over(chunks, n):,.0f} times over in an epoch. Use "
            f"jaxbatch.Chunks(data, batch_size){rising}.",
            stacklevel=4,
        )
    lanes = sum(stream.lanes or 0 for stream in laned)
    lifetime = max(map(_lifetime, laned), default=0)
    need = sum(lane_bytes(stream, chunkings, n) for stream in laned)
    cache = ChunkCache(lanes, lifetime, max(4 * need, KEPT_WHOLE))
    stored |= followed
    columns = {way: by_table(stored[i] for i in kept if kept[i] == way) for way in (True, False)}
    is_in_order = not plan.key.keyed and len(laned) == len(streams)
    leaves = {
        i: LeafCache(cache, way, stored[i].is_shared, columns[way], is_in_order, extents.get(i, {}))
        for i, way in kept.items()
    }
    return Caching(cache, leaves, {i: stored[i] for i in kept})


def _lifetime(stream: Stream) -> float:
    """How many rows of the whole data are read while a lane goes through one chunk."""
    return max(max(stream.chunk_rows, 2) * (stream.lanes or 0), stream.burst) / stream.share


def _chunk_spans(streams: list[Stream]) -> Spans:
    """The chunks that lanes shuffle, in order."""
    spans = [
        spans_of(stream.start + offsets_of(stream.chunks)[:-1], stream.chunks, 0)
        for stream in streams
        if stream.chunks is not None
    ]
    return np.concatenate([np.zeros((0, 3), np.int64), *spans])


def _extents(source: Source, spans: Spans) -> dict[Hashable, Extents]:
    by_store = collections.defaultdict[Hashable, list[Extents]](list)
    for extents in source.extents(spans) if len(spans) else ():
        by_store[extents.store] += [extents] if len(extents.starts) else []
    return {store: Extents.merged(some) for store, some in by_store.items() if some}


def _as_chunks(extents: dict[Hashable, Extents], spans: Spans, n: int) -> Chunking:
    sizes = np.concatenate([each.nbytes for each in extents.values()])
    return Chunking(np.union1d(spans[:, 0], [0, n]), int(sizes.sum()), int(sizes.max()))


def _follows(streams: list[Stream], chunks: Chunking) -> bool:
    """Whether every stream shuffles whole chunks of these, which it then pays to read whole."""
    if chunks.edges is None or any(stream.chunks is None for stream in streams):
        return False
    return bool(np.isin(_chunk_spans(streams)[:, 0], chunks.edges).all())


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
