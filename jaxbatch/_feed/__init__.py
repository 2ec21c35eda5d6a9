"""The way of a batch, which is the same for every driver and every backend.

    plan  ->  read  ->  transfer  ->  finish

`plan` turns a key and steps into row numbers. `read` copies those rows of the leaves that are on
the host. `transfer` sends them to the devices. `finish` gathers the leaves that are there already,
and masks, transforms and shards the batch. A `Block` of consecutive steps passes from one to the
next.

`feed` runs the first three in the background, with the numbers that `tuning` chooses. The last is
a program, which `launch` starts from the caller's thread. `pipeline` says which leaf goes where.
"""
