"""`prepare_data` is SCICO's function that reshapes a batch for `pmap`.

It uses the same layout as `create_input_iter`, which also transfers the batches.
"""

import jax

from jaxbatch._core.arrays import PyTree
from jaxbatch._placement.layout import PerLocalDevice, layout_of
from jaxbatch._sources.columns import as_source


def prepare_data(xs: PyTree) -> PyTree:
    """Reshape every leaf to `(jax.local_device_count(), -1, ...)`, and transfer nothing.

    Examples:
        >>> jb.prepare_data(np.ones((16, 3))).shape[0] == jax.local_device_count()
        True
    """
    layout = layout_of(PerLocalDevice())
    for path, leaf in jax.tree.leaves_with_path(xs):
        name = f"xs{jax.tree_util.keystr(path)}"
        num_rows = len(as_source(leaf, name))
        layout.check_size(num_rows, f"The leaf is {name}.")
    return layout.arrange(xs)
