"""Mosaic Streaming's shards with zstd, for their size alone. It unpacks them to disk before it reads."""

from functools import partial

from benchmarks.loaders import mosaic

write = partial(mosaic.write, compression="zstd")
