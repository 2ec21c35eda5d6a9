"""Readers for common formats. They read the paths and URLs that you give, and never unpickle."""

from jaxbatch.datasets._idx import load_idx, load_mnist
from jaxbatch.datasets._image_folder import load_image_folder
from jaxbatch.datasets._jsonl import load_jsonl
from jaxbatch.datasets._megatron import load_megatron
from jaxbatch.datasets._movielens import load_movielens
from jaxbatch.datasets._npy import load_npy
from jaxbatch.datasets._parquet import load_parquet
from jaxbatch.datasets._precomputed import load_precomputed
from jaxbatch.datasets._tables import from_arrow
from jaxbatch.datasets._tar import load_tar
from jaxbatch.datasets._tfds import load_tfds
from jaxbatch.datasets._tfrecord import load_tfrecord
from jaxbatch.datasets._tokens import load_tokens

__all__ = [
    "from_arrow",
    "load_idx",
    "load_image_folder",
    "load_jsonl",
    "load_megatron",
    "load_mnist",
    "load_movielens",
    "load_npy",
    "load_parquet",
    "load_precomputed",
    "load_tar",
    "load_tfds",
    "load_tfrecord",
    "load_tokens",
]
