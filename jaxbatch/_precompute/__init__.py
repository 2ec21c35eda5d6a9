"""`precompute`, which calls a function on every row once and keeps the results in a folder.

    inputs  ->  f  ->  results  ->  pieces  ->  joining

`precompute.py` is the outline of a call. `inputs.py` cuts the data into *pieces*, and reads them
through the sources, the chunk cache and the collator that a loader uses. A `Job` computes or checks
one piece at a time, and `workers.py` runs it on the package's pools or on the user's executor.
Callers that work at once meet only in the `Folder`. `check.py` compares new results with stored
ones, and `fingerprints.py` tells when all of them have to be compared.
"""
