"""Pure-functional batching for JAX. A batch is a function of `(key, data, sampler, step)`."""

from jaxbatch import compat, datasets, images, samplers
from jaxbatch._core.masked import Masked, masked_mean
from jaxbatch._core.rng import permutation
from jaxbatch._data.around import around
from jaxbatch._data.concat import concat
from jaxbatch._data.pack import pack
from jaxbatch._data.split import split
from jaxbatch._data.subset import subset
from jaxbatch._drivers.functions import (
    batch_at,
    epoch_batches,
    indices_at,
    permutation_table,
    step_of,
    take,
)
from jaxbatch._drivers.loader import Loader
from jaxbatch._drivers.prefetch import prefetch_to_device
from jaxbatch._drivers.scan import scan
from jaxbatch._drivers.shard_data import shard_data
from jaxbatch._placement.layout import PerDevice
from jaxbatch._placement.shard import shard, unshard
from jaxbatch._precompute.precompute import precompute
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.records import Records
from jaxbatch._sources.windows import Windows
from jaxbatch.compat import IterateData, create_input_iter, prepare_data
from jaxbatch.samplers import Buckets, Chunks, Epochs, Mixture, Poisson, Ramp, Uniform, Weighted

__version__ = "0.4.0"

__all__ = [
    "Buckets",
    "Chunks",
    "Epochs",
    "IterateData",
    "Loader",
    "Masked",
    "Mixture",
    "PerDevice",
    "Poisson",
    "Ragged",
    "Ramp",
    "Records",
    "Uniform",
    "Weighted",
    "Windows",
    "around",
    "batch_at",
    "compat",
    "concat",
    "create_input_iter",
    "datasets",
    "epoch_batches",
    "images",
    "indices_at",
    "masked_mean",
    "pack",
    "permutation",
    "permutation_table",
    "precompute",
    "prefetch_to_device",
    "prepare_data",
    "samplers",
    "scan",
    "shard",
    "shard_data",
    "split",
    "step_of",
    "subset",
    "take",
    "unshard",
]
