"""The three phases of a batch, which every driver runs.

`plan` turns a key and steps into row numbers. `read` fetches those rows of the leaves that are on
the host. `finish` gathers the other leaves, and masks, transforms and shards the batch. A `Block`
of steps passes from one to the next, and `pipeline` says which leaf goes to which.
What is `staying` on the host is only read.
"""
