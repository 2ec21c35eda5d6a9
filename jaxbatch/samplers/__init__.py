"""Samplers choose the rows of each step. This module also holds what a new one needs.

`_protocol.py` says what a sampler is, and each sampler has a file of its name. `_uniform.py` is
the shortest one to learn from. Three more files hold arithmetic that the samplers use:

- `_stages.py` finds a step's place in the data, when the batch size can change during a run.
- `_padding.py` chooses the few sizes that `Buckets` and `Ramp` pad to.
- `_apportionment.py` divides the draws of a `Mixture` among its parts.
"""

from jaxbatch._core.rng import Rng
from jaxbatch.samplers._buckets import Buckets
from jaxbatch.samplers._chunks import Chunks
from jaxbatch.samplers._epochs import Epochs
from jaxbatch.samplers._mixture import Mixture
from jaxbatch.samplers._poisson import Poisson
from jaxbatch.samplers._protocol import Sampler, Selection, Shape
from jaxbatch.samplers._ramp import Ramp
from jaxbatch.samplers._uniform import Uniform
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
    "Uniform",
    "Weighted",
]
