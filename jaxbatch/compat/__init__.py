"""Interfaces that people already have training code for. They need no PyTorch or TensorFlow."""

from jaxbatch.compat._by_length import BySequenceLengthSampler
from jaxbatch.compat._differential_privacy import (
    benchmark,
    imdb_loader,
    movielens_loader,
    stackoverflow_tag_loader,
    stackoverflow_tag_loader_cached,
)
from jaxbatch.compat._numpy_batcher import NumpyBatcher
from jaxbatch.compat._scico import IterateData, create_input_iter, prepare_data
from jaxbatch.compat._torch_style import (
    FlattenAndCast,
    InfiniteDataLoader,
    NumpyLoader,
    numpy_collate,
)
from jaxbatch.compat._varying import BatchSizeVaryingDataLoader

__all__ = [
    "BatchSizeVaryingDataLoader",
    "BySequenceLengthSampler",
    "FlattenAndCast",
    "InfiniteDataLoader",
    "IterateData",
    "NumpyBatcher",
    "NumpyLoader",
    "benchmark",
    "create_input_iter",
    "imdb_loader",
    "movielens_loader",
    "numpy_collate",
    "prepare_data",
    "stackoverflow_tag_loader",
    "stackoverflow_tag_loader_cached",
]
