"""Whole datasets. `dataset` checks a user's pytree and wraps its leaves in sources.

The other files are the functions that make one dataset from others: `split`, `subset`, `concat`,
`around` and `pack`.
"""
