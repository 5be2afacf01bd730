"""LitData's chunks with zstd, for their size alone. It reads uncompressed ones faster."""

from functools import partial

from benchmarks.loaders import litdata

write = partial(litdata.write, compression="zstd")
