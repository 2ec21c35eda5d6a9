"""What a source is, and the tools that all sources share.

Start with `source`, which has the interface, and `spec`, which has the description that a source
gives of itself. `spans` and `padding` deal with runs of consecutive rows, and `cache` keeps decoded
chunks. `snapshot`, `collate` and `stack` turn records, which come one at a time, into a batch.
"""
