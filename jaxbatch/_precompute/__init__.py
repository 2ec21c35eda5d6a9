"""`precompute`, which calls a function on every row once and keeps the results in a folder.

    inputs  ->  f  ->  results  ->  storage: pieces, and then parts

`precompute.py` is the outline of a call. The input is cut into *pieces*. A `Job` computes or checks
one piece at a time, and `workers.py` says where it runs. Callers that work at once meet only in the
`Folder`. `check.py` compares new results with stored ones, and `fingerprints.py` tells when all of
them have to be compared.
"""
