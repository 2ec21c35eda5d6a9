"""The sources, one to a file. `_reading/source.py` has the interface that they all implement.

- These hold values: `dense`, `sparse`, `mapped`, `remote_array`, `lazy_array`, `arrow`, `parquet`,
  `texts` and `shards`.
- These read from other sources: `view`, `ragged`, `uncounted_ragged`, `windows`, `gathered`,
  `packed` and `records`.

`recognise` and `columns` choose the source for each leaf that a user passes. The other files are
parts of sources: `chunked` and `composite` are base classes, `index` and `neighbours` choose rows,
`map_style` reads for `records`, `handles` pickles open files, and `mistakes` and `gaps` check
views.
"""
