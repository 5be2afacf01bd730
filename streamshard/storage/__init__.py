"""Bytes in and out of fsspec. The other folders use a `Store`, which reaches a `Backend` through the retry policy.

A new option of our own is a keyword of `ss.open` that is handed to `Store`, which checks and keeps it, as with
`read_threads`. An option of a file system needs no code, since `storage_options` goes to fsspec as it is. A new kind of
storage, or a default for one, goes in `backends/`.
"""
