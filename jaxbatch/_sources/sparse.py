"""SciPy's sparse matrices, made dense one batch at a time."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._core.extras import is_instance
from jaxbatch._reading.index import Index
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spec import RowType, Spec


def is_sparse(leaf: Any) -> bool:
    return is_instance(leaf, "scipy.sparse", "spmatrix", "sparray")


def is_backed_sparse(leaf: Any) -> bool:
    """Whether it is a sparse matrix that anndata has left on disk."""
    return is_instance(leaf, "anndata.abc", "CSRDataset", "CSCDataset")


class Sparse(Source):
    def __init__(self, matrix: Any, name: str) -> None:
        if matrix.ndim != 2:
            raise ValueError(
                f"{name} is sparse with shape {matrix.shape}, not a matrix. Pass its .toarray()."
            )
        self.matrix = matrix.tocsr()
        if not self.matrix.has_canonical_format:  # so that the values checked are the sums
            self.matrix = self.matrix.copy()
            self.matrix.sum_duplicates()

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def describe(self) -> Spec:
        return Spec(RowType(self.matrix.shape[1:], dtypes.native(self.matrix.dtype)), "memory")

    def read(self, request: Request) -> np.ndarray:
        chosen = self.matrix[np.asarray(request.rows)]
        return chosen.toarray(out=aligned_empty(chosen.shape, self.dtype))

    def arrays_in_memory(self) -> list[np.ndarray]:
        return [self.matrix.data]

    def as_leaf(self) -> Any:
        return self.matrix

    def select(self, index: Index, size: int) -> Source:
        return Sparse(self.matrix[index(np.arange(size))], "data")

    def join(self, parts: Sequence[Source], names: Sequence[str]) -> Source | None:
        if not all(isinstance(part, Sparse) for part in parts):
            return None
        matrices = [part.as_leaf() for part in parts]
        return Sparse(sys.modules["scipy.sparse"].vstack(matrices, format="csr"), names[0])
