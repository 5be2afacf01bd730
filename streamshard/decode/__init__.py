"""Decoders for `Dataset(decode=)`. Each takes the encoded files of a whole batch, and fills one array."""

from streamshard.decode.audio import Audio
from streamshard.decode.image import Image
from streamshard.decode.video import Video

__all__ = ["Audio", "Image", "Video"]
