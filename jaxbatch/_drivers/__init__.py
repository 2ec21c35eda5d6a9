"""The ways to run a sampler over a dataset: pure functions, `scan` and `Loader`."""
