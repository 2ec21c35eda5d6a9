"""`FlattenAndCast` is a transform for the image datasets that people pass to `NumpyLoader`."""

from typing import Any

import numpy as np

from jaxbatch._core import dtypes


class FlattenAndCast:
    """A transform that turns an image into a flat float32 array.

    Examples:
        >>> jb.compat.FlattenAndCast()([[1, 2], [3, 4]])
        array([1., 2., 3., 4.], dtype=float32)
    """

    def __call__(self, pic: Any) -> np.ndarray:
        image = dtypes.to_numpy(pic, "pic")
        return image.astype(np.float32).ravel()
