"""A Hugging Face processor, which turns images into a vision-language model's tokens and pixels."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamshard.errors import InputError, SettingsError
from streamshard.inputs.images import MOST_PIXELS, open_image

IMAGES = "data"  # The field with the list of a chat's image files.
IMAGES_END = "images_end"  # The field that counts a chat's tokens up to the end of its last image.

_TRIAL_SIZES = ((40, 30), (640, 480), (1100, 2500))
_OF_TEXT = ("input_ids", "attention_mask", "text_replacement_offsets")
_MARKS = ("mm_token_type_ids", "token_type_ids")


@dataclass(frozen=True)
class Processed:
    """What a processor makes of a text and its images."""

    ids: Any
    replacements: list[tuple[int, int, str]]  # Where each placeholder starts and ends, and the text that it becomes.
    marks: dict[str, Any]  # The model's arguments that are 1 at the images' tokens.
    pixels: dict[str, Any]  # The model's arguments that describe the images.


class ImageProcessor:
    """Wraps a loaded processor, and refuses one that does more to a text than replace its placeholders.

    Attributes:
        digest: A hash of the tokens that some trial images get. Manifests store it, so it must stay as it is.
        places_images: Whether the model gives an image's tokens positions or attention of their own.
    """

    def __init__(self, loaded: Any) -> None:
        self._loaded = loaded
        self.name = type(loaded).__name__
        if not all(getattr(loaded, part, None) is not None for part in ("image_processor", "image_token", "tokenizer")):
            raise SettingsError(f"{self.name} is no processor of text and images. Name a vision-language model's.")
        from PIL import Image

        self.placeholder = str(loaded.image_token)
        trial = self.of_images([Image.new("RGB", size) for size in _TRIAL_SIZES])
        # The token that an image fills. It need not be the placeholder, and then the tokenizer names it.
        self.token_id = getattr(loaded.tokenizer, "image_token_id", None) or getattr(loaded, "image_token_id", None)
        if not self._only_replaces(trial):
            raise SettingsError(
                f"{self.name} does not simply give each image its tokens in the text, so they cannot be stored. "
                "Convert without --processor, and call the processor in the Dataset's collate=."
            )
        self.digest = hashlib.sha256(json.dumps(trial.ids.tolist()).encode()).hexdigest()[:32]
        self.places_images = bool(trial.marks) or "image_grid_thw" in trial.pixels

    @property
    def definition(self) -> str:
        """The tokenizer as JSON. It may differ from the model's file, since a processor can add tokens and rules."""
        return str(self._loaded.tokenizer.backend_tokenizer.to_str())

    @property
    def special_tokens(self) -> dict[str, str]:
        tokens = self._loaded.tokenizer.special_tokens_map
        return {name: token for name, token in tokens.items() if isinstance(token, str)}

    @property
    def chat_template(self) -> Any:
        return self._loaded.chat_template

    def opened(self, file: bytes) -> Any:
        """An upright image. The processor has its own way to give it three channels."""
        from PIL import ImageOps

        try:
            image = open_image(file)
            if image.width * image.height > MOST_PIXELS:
                raise InputError(f"it has more pixels than the limit of {MOST_PIXELS:,}")
            image = ImageOps.exif_transpose(image)
        except (OSError, SyntaxError, ValueError) as error:
            raise InputError(str(error).rstrip(".")) from error
        return image if getattr(self._loaded.image_processor, "do_convert_rgb", False) else image.convert("RGB")

    def of_images(self, images: Sequence[Any]) -> Processed:
        """The images as if one sample had them all, so that none is padded to the tiles of another sample."""
        return self.of_text(self.placeholder * len(images), images)

    def of_text(self, text: str, images: Sequence[Any]) -> Processed:
        """What the processor makes of a rendered chat and its images."""
        options = {"add_special_tokens": False, "return_text_replacement_offsets": True}
        made = self._loaded(text=[text], images=[list(images)], **options)
        replaced = made.get("text_replacement_offsets") or [[]]
        return Processed(
            ids=np.asarray(made["input_ids"][0]),
            replacements=[(*one["span"], one["replacement"]) for one in replaced[0]],
            marks={name: np.asarray(made[name][0]) for name in _MARKS if name in made},
            pixels={name: np.asarray(value) for name, value in made.items() if name not in (*_OF_TEXT, *_MARKS)},
        )

    def _only_replaces(self, trial: Processed) -> bool:
        """Whether a trial shows that the processor only replaces each image's placeholder with tokens."""
        if len(trial.replacements) != len(_TRIAL_SIZES) or not np.any(trial.ids == self.token_id):
            return False
        marks_fit = all(np.array_equal(mark, trial.ids == self.token_id) for mark in trial.marks.values())
        return marks_fit and "cross_attention_mask" not in trial.pixels


@functools.lru_cache(2)
def processor_of_worker(name: str) -> ImageProcessor:
    """Loads a processor once in each process. A conversion clears this as it starts, since the files may change."""
    return load_processor(name)


def load_processor(name: str) -> ImageProcessor:
    """The processor of a model on the Hugging Face Hub or in a local folder. No code of that model's is run."""
    if not (importlib.util.find_spec("transformers") and importlib.util.find_spec("PIL")):
        raise SettingsError("A processor needs two libraries: pip install 'streamshard[images,transformers]'.")
    from transformers import AutoProcessor

    try:
        loaded = AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        detail = str(error).strip().partition("\n")[0].rstrip(".")
        raise SettingsError(
            f'The processor "{name}" cannot be loaded ({detail}). Pass the name of a Hugging Face model that has one, '
            "or a local folder."
        ) from error
    return ImageProcessor(loaded)
