"""A sparse matrix of SciPy, which is made dense one batch at a time."""

from typing import Any

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spec import RowType, Spec


class Sparse(Source):
    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix.tocsr()
        # A cell may be stored several times. The values are checked, so they must be the sums.
        if not self.matrix.has_canonical_format:
            self.matrix = self.matrix.copy()
            self.matrix.sum_duplicates()

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def describe(self) -> Spec:
        row = RowType(self.matrix.shape[1:], dtypes.native(self.matrix.dtype))
        return Spec(row, "memory")

    def read(self, request: Request) -> np.ndarray:
        chosen = self.matrix[np.asarray(request.rows)]
        return chosen.toarray(out=aligned_empty(chosen.shape, self.dtype))
