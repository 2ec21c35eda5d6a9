"""Where the input is cut. A piece is saved as one, and a stretch of pieces goes to one worker."""

import itertools
import math

import numpy as np

from jaxbatch._core.arrays import locate
from jaxbatch._precompute.inputs import Inputs

MOST_ROWS = 2**14
_FEWEST_PIECES = 32
_MOST_INPUT = 2**25  # bytes of decoded chunks in a piece, since a worker may be handed them at once
_CHUNKS_FOR_A_CUT = 16


def piece_edges(inputs: Inputs) -> list[int]:
    """The first row of each piece, and the end. Pieces hold whole batches, and follow chunks.

    They depend on the data alone, so that all callers agree. There are enough to keep many workers
    busy, and few enough that saving them takes little time.
    """
    n, unit, chunks = inputs.size, inputs.batch_size or 1, inputs.chunks
    rows = min(MOST_ROWS, 4 * math.isqrt(n), n // _FEWEST_PIECES)
    if chunks:
        rows = min(rows, _MOST_INPUT * n // max(chunks.total_bytes, 1))
    rows = max(rows // unit, 1) * unit
    if not chunks or chunks.edges is None:
        return [*range(0, n, rows), n]
    edges, good = [0], chunks.edges[(chunks.edges % unit == 0) | (chunks.edges == n)]
    while (start := edges[-1]) < n:
        last_good = int(good[np.searchsorted(good, start + rows, side="right") - 1])
        edges.append(last_good if last_good > start else start + rows)
    return edges


def stretches(inputs: Inputs, edges: list[int], fewest: int = 1) -> list[range]:
    """Runs of pieces that share no chunk with the next run, so that each chunk is read once.

    Batches or windows may lie across the edges of all chunks. Then a run ends after some chunks
    all the same, and the one in which it ends is read twice. That gives `fewest` runs at least, if
    there are as many chunks.
    """
    pieces, chunks = len(edges) - 1, inputs.chunks
    if not chunks or chunks.edges is None:
        return [range(i, i + 1) for i in range(pieces)]
    chunk_of = locate(chunks.edges, np.array(edges)).tolist()
    is_clean = np.isin(edges, chunks.edges) & (not chunks.is_shared)
    most, cuts = max(1, min(_CHUNKS_FOR_A_CUT, (len(chunks.edges) - 1) // fewest)), [0]
    for i in range(1, pieces):
        if is_clean[i] or chunk_of[i] - chunk_of[cuts[-1]] >= most:
            cuts.append(i)
    return list(itertools.starmap(range, itertools.pairwise([*cuts, pieces])))
