"""The parts that every other folder is built from. They import nothing else from jaxbatch.

`arrays` lets one piece of code run in NumPy and in JAX. `checks` validates the user's arguments,
and `dtypes` the user's data. `masked` marks padding. `rng` is the source of all randomness, and is
built on `order` and `wide`. `buffers` and `memory_map` provide memory, and `extras` imports the
optional libraries.
"""
