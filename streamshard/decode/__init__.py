"""Decoders for `Dataset(decode=)`. Each takes the encoded files of a whole batch, and fills one array."""

from streamshard.decode.image import Image

__all__ = ["Image"]
