"""The arguments that give a vision-language model the images of a batch."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from streamshard.errors import SettingsError
from streamshard.inputs.processor import IMAGES, ImageProcessor, load_processor
from streamshard.transforms.arrays import Array


def processor_of(given: Any) -> ImageProcessor:
    """The argument `processor`, which is loaded already or names one."""
    return load_processor(os.fspath(given)) if isinstance(given, str | os.PathLike) else ImageProcessor(given)


def leak_of_processor(processor: ImageProcessor) -> str | None:
    """Why packed rows are wrong for the models of this processor and what to do, or None if they are right."""
    if not processor.places_images:
        return None
    return (
        f"The models of {processor.name} give an image's tokens positions or attention of their own, which a packed "
        "row cannot keep apart. Use max_tokens= in place of pack=, and leave out varlen."
    )


def image_arguments(processor: ImageProcessor, files: Any, ids: Array) -> dict[str, Array]:
    """The pixels of the files, in the order of their tokens among the `ids`. A batch without images has none."""
    images = [processor.opened(file) for file in _flattened(files)]
    made = processor.of_images(images) if images else None
    is_image = ids == processor.token_id
    needed = np.count_nonzero(made.ids == processor.token_id) if made else 0
    if needed != is_image.sum():
        raise SettingsError(
            f'The batch has {is_image.sum():,} tokens of images, but its {len(images):,} images in "{IMAGES}" need '
            f'{needed:,}. Pass the processor that converted the data, keep "{IMAGES}" selected and the sizes of its '
            "images as they are, and pad with another token."
        )
    return made.pixels | {name: is_image.astype(np.int64) for name in made.marks} if made else {}


def _flattened(files: Any) -> Iterator[bytes]:
    """Yields each file in a batch's nested lists: one for each sample, and if packed one for each row."""
    if isinstance(files, bytes):
        yield files
    elif isinstance(files, list):
        for item in files:
            yield from _flattened(item)
