"""The images of a chat: finding their files and their placeholders, and giving them the processor's tokens."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.errors import InputError
from streamshard.format.nested import Ints
from streamshard.inputs.processor import IMAGES, ImageProcessor, Processed, processor_of_worker
from streamshard.writing.chats.marks import Span
from streamshard.writing.chats.mask import masked_tokens
from streamshard.writing.chats.records import bad_record
from streamshard.writing.chats.rendering import template_fault
from streamshard.writing.chats.specials import added_tokens
from streamshard.writing.chats.turns import Turn, is_text_part

USUAL_IMAGE_FIELDS = ("images", "image")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_OTHER_MEDIA = re.compile("audio|video")


@dataclass(frozen=True)
class ChatImages:
    """The `fields` that may hold a chat's images, and the ids that the tokenizer puts `before` and `after` a text."""

    processor_name: str
    fields: tuple[str, ...]
    definition: str
    before: tuple[int, ...]
    after: tuple[int, ...]

    @property
    def _processor(self) -> ImageProcessor:
        """This process's copy of the processor."""
        return processor_of_worker(self.processor_name)

    def gathered(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """The sample with its images' files as a list in one field. Of Hugging Face's records, the paths stay."""
        holders = [name for name in dict.fromkeys([*self.fields, IMAGES]) if _items(sample.get(name))]
        with_files = [name for name in holders if all(map(_content, _items(sample[name])))]
        if not holders:
            return {**sample, IMAGES: []}
        if not with_files:
            raise InputError(
                f'"{holders[0]}" does not hold the bytes of image files. If it has paths, pass --file {holders[0]}.',
                field=holders[0],
            )
        name = with_files[0]
        if len(with_files) > 1 or (name != IMAGES and IMAGES in holders):
            other = with_files[1] if len(with_files) > 1 else IMAGES
            raise InputError(f'"{name}" holds the images, and "{other}" is in their way. Rename it.', field=other)
        return {**sample, name: _paths(sample[name]), IMAGES: [_content(one) for one in _items(sample[name])]}

    def placed(self, turns: list[Turn], count: int, field: str) -> list[Turn]:
        """The turns with a plain part for each image. In a chat with no such parts, `<image>` stands for one."""
        if not any(_is_image(part) for turn in turns for part in _parts(turn)):
            placeholder = re.compile(f"<image>|{re.escape(self._processor.placeholder)}")
            turns = [turn if turn["role"] == "assistant" else _with_image_parts(turn, placeholder) for turn in turns]
        if any(_OTHER_MEDIA.search(str(part.get("type"))) for turn in turns for part in _parts(turn)):
            raise bad_record(field, "has audio or video, and --processor stores only images")
        found = [(turn["role"], part) for turn in turns for part in _parts(turn) if _is_image(part)]
        if len(found) != count:
            raise bad_record(field, f"has placeholders and images that differ in number: {len(found)} and {count}")
        for number, (role, part) in enumerate(found):
            if role == "assistant":
                raise bad_record(field, "has an image in an answer, which a model cannot learn to write")
            if part.get("index", number) != number:
                problem = f"shows the image of index {part['index']!r:.20} where that of {number} is next"
                raise bad_record(field, problem)
        return [_with_plain_images(turn) for turn in turns]

    def tokenized(
        self, text: str, spans: list[Span], definition: str | None, files: list[bytes]
    ) -> tuple[Ints, NDArray[np.bool_], int]:
        """The ids and the mask of a rendered chat, and the count of tokens up to the end of its last image."""
        processor = self._processor
        if (written := text.count(processor.placeholder)) != len(files):
            raise template_fault(
                f"writes placeholders that differ in number from the images: {written} and {len(files)}"
            )
        processed = self._processed(text, files) if files else None
        last_image_end = 0  # in characters
        for start, stop, replacement in reversed(processed.replacements if processed else []):
            text = text[:start] + replacement + text[stop:]
            growth = len(replacement) - (stop - start)
            spans = [_shifted(span, stop, growth) for span in spans]
            last_image_end = (last_image_end or stop) + growth
        added = added_tokens(self.definition)
        ids, mask = masked_tokens(text, spans, definition, added)
        # A chat that spells a special token has another definition, and differs on purpose.
        if processed and definition == self.definition and not np.array_equal(ids, processed.ids):
            raise InputError(f"{processor.name} changes more than the placeholders. Call it in the Dataset's collate=.")
        # Hugging Face adds the tokenizer's own tokens as to any text, unless the template has written the start token.
        start_token = processor.special_tokens.get("bos_token")
        has_start_token = start_token and text.startswith(start_token)
        before = () if has_start_token else self.before
        after = () if has_start_token else self.after
        images_end = 0
        if last_image_end:
            _, up_to_images_end = masked_tokens(text, [(0, last_image_end)], definition, added)
            images_end = int(up_to_images_end.sum())
        if images_end:
            images_end += len(before)
        ids = np.array([*before, *ids.tolist(), *after], np.int64)
        mask = np.pad(mask, (len(before), len(after)))
        return ids, mask, images_end

    def _processed(self, text: str, files: list[bytes]) -> Processed:
        """What the processor makes of a rendered chat and its image files. A failure is an `InputError`."""
        images = []
        for number, file in enumerate(files, 1):
            try:
                images.append(self._processor.opened(file))
            except InputError as error:
                advice = "Write it again, or pass --on-error skip."
                raise InputError(f"image {number} cannot be read: {error.reason}. {advice}") from None
        try:
            return self._processor.of_text(text, images)
        except ValueError as error:
            advice = "Fix the record, or pass --on-error skip."
            raise InputError(f"the processor refuses the images ({error!s:.200}). {advice}") from error


def _shifted(span: Span, place: int, growth: int) -> Span:
    """Where a span lies once the text before `place` has grown by so many characters."""
    start, stop = span
    if start >= place:
        start += growth
    if stop >= place:
        stop += growth
    return start, stop


def _items(value: Any) -> list[Any]:
    """The images in a field as a list, whether it holds none, one or several."""
    if value is None or (isinstance(value, str) and not value):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _content(item: Any) -> bytes | None:
    """An image's bytes, given as they are or in a Hugging Face record. Anything else gives None."""
    content = item.get("bytes") if isinstance(item, Mapping) else item
    return content if isinstance(content, bytes) else None


def _paths(value: Any) -> Any:
    """The `path` of a Hugging Face image record, or of each in a list. Other values give None."""
    if isinstance(value, list | tuple):
        return [_paths(item) for item in value]
    return value.get("path") if isinstance(value, Mapping) else None


def _parts(turn: Turn) -> list[dict[str, Any]]:
    """The parts of a turn's content, which plain text does not have."""
    content = turn.get("content")
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_TYPES


def _with_plain_images(turn: Turn) -> Turn:
    """The turn with each part that holds an image replaced by {"type": "image"}."""
    if not _parts(turn):
        return turn
    return {**turn, "content": [{"type": "image"} if _is_image(part) else part for part in turn["content"]]}


def _with_image_parts(turn: Turn, placeholder: re.Pattern[str]) -> Turn:
    """The turn with a part of an image for each placeholder in its text."""
    content = turn.get("content")
    given: list[Any] = content if isinstance(content, list) else [{"type": "text", "text": content}]
    parts: list[Any] = []
    for part in given:
        if not (is_text_part(part) and placeholder.search(part["text"])):
            parts.append(part)
            continue
        for number, text in enumerate(placeholder.split(part["text"])):
            if number:
                parts.append({"type": "image"})
            if text:
                parts.append({**part, "text": text})
    return turn if parts == given else {**turn, "content": parts}
