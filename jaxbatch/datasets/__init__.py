"""Readers for the files of common datasets. They read your paths, and download nothing."""

from jaxbatch.datasets._idx import load_idx, load_mnist
from jaxbatch.datasets._movielens import load_movielens
from jaxbatch.datasets._npy import load_npy

__all__ = ["load_idx", "load_mnist", "load_movielens", "load_npy"]
