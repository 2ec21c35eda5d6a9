"""Samplers choose the rows of each step. This module also holds what a new one needs."""

from jaxbatch._core.rng import Rng
from jaxbatch.samplers._buckets import Buckets
from jaxbatch.samplers._chunks import Chunks
from jaxbatch.samplers._epochs import Epochs
from jaxbatch.samplers._mixture import Mixture
from jaxbatch.samplers._poisson import Poisson
from jaxbatch.samplers._protocol import Sampler, Selection, Shape
from jaxbatch.samplers._ramp import Ramp
from jaxbatch.samplers._weighted import Weighted

__all__ = [
    "Buckets",
    "Chunks",
    "Epochs",
    "Mixture",
    "Poisson",
    "Ramp",
    "Rng",
    "Sampler",
    "Selection",
    "Shape",
    "Weighted",
]
