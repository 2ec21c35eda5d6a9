"""Interfaces that people already have training code for. They need no PyTorch or TensorFlow.

Each keeps the names and the arguments of its original, and is a thin shell over the core. The
migration guide lists the ways in which each one differs, beside the native spelling.
"""

from jaxbatch.compat._batch_size_varying import BatchSizeVaryingDataLoader
from jaxbatch.compat._benchmark import benchmark
from jaxbatch.compat._by_sequence_length import BySequenceLengthSampler
from jaxbatch.compat._create_input_iter import create_input_iter
from jaxbatch.compat._flatten_and_cast import FlattenAndCast
from jaxbatch.compat._imdb import imdb_loader
from jaxbatch.compat._infinite_data_loader import InfiniteDataLoader
from jaxbatch.compat._iterate_data import IterateData
from jaxbatch.compat._movielens import movielens_loader
from jaxbatch.compat._numpy_batcher import NumpyBatcher
from jaxbatch.compat._numpy_collate import numpy_collate
from jaxbatch.compat._numpy_loader import NumpyLoader
from jaxbatch.compat._prepare_data import prepare_data
from jaxbatch.compat._stackoverflow import stackoverflow_tag_loader, stackoverflow_tag_loader_cached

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
