"""One JSON object as Python values, and what in it cannot be stored as it was written."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Callable
from typing import Any

from streamshard.errors import InputError
from streamshard.format.schema import MAX_DEPTH
from streamshard.format.values import JsonObject
from streamshard.inputs.declared_values import Spelled
from streamshard.inputs.json import punctuation
from streamshard.inputs.unreadable import Unreadable

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class ParsedObject(JsonObject):
    """A sample's values, its bytes, and for each field that cannot be stored as it is, the reason."""

    data: bytes
    faults: dict[str, InputError]


def parse_record(text: str, advise: Callable[[str], str], spelling: bool) -> ParsedObject:
    """Parses one object, noting its fields' faults in place of raising them. `spelling` keeps floats' own digits."""
    decoder = _SPELLING_DECODER if spelling else _DECODER
    try:
        record = ParsedObject(parse(text, advise, decoder))
        record.faults = {}
    except InputError as error:
        if error.line:  # An error of syntax belongs to no one field.
            raise
        found = _by_field(text, advise, decoder)
        if found is None:
            raise
        record = found
    record.data = text.encode()
    return record


def _by_field(text: str, advise: Callable[[str], str], decoder: json.JSONDecoder) -> ParsedObject | None:
    """Parses each field alone, to find those at fault. None if the text is not a series of named fields."""
    data = text.strip().encode()
    cuts = punctuation.Scanner().scan(data, 1).places.tolist()
    is_braced = data.startswith(b"{") and data.endswith(b"}") and cuts[-1] == len(data) - 1
    if not is_braced or any(data[cut] != punctuation.COMMA for cut in cuts[1:-1]):
        return None
    record = ParsedObject()
    record.faults = {}
    for start, stop in itertools.pairwise(cuts):
        member = data[start + 1 : stop].decode().strip()
        try:
            name, _ = _DECODER.raw_decode(member)
            name.encode()  # Fails unless it is valid text.
        except (ValueError, AttributeError, RecursionError):
            return None
        if name in record:
            record.faults[name] = _repeated_key(name)
        try:
            record.update(parse(f"{{{member}}}", advise, decoder))
        except InputError as fault:
            record.faults[name] = fault
            try:
                record.update(_LENIENT_DECODER.decode(f"{{{member}}}"))
            except json.JSONDecodeError:
                parse(text, advise, _LENIENT_DECODER)  # Raises the error of syntax, with its place in the whole text.
                return None
            except (ValueError, RecursionError):
                record[name] = Unreadable(fault)
    return record


def depth_of(text: bytes) -> int:
    """How deeply the brackets of a JSON text are nested."""
    return max((int(marks.levels.max(initial=0)) for marks in punctuation.of_text(text)), default=0)


def parse(text: str, advise: Callable[[str], str], decoder: json.JSONDecoder | None = None) -> dict[str, Any]:
    """Parses one JSON object. The line of an `InputError`, if it has one, counts within the text."""
    if text.count("[") + text.count("{") > MAX_DEPTH and depth_of(text.encode()) > MAX_DEPTH:
        raise InputError(f"values are nested more than {MAX_DEPTH} deep. Flatten them, or store them as a string.")
    try:
        sample = (decoder or _DECODER).decode(text)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        column = "" if not text or (error.lineno == 1 and "\n" in text) else f" at column {error.colno}"
        problem = f"{error.msg.removesuffix(' at')}{column}, near {near!r}"
        advice = _syntax_advice(text, error.pos) or advise(text)
        raise InputError(f"this is not valid JSON ({problem}). {advice}", line=error.lineno) from None
    except ValueError:
        raise InputError("an integer has too many digits to store. Put it in quotes.") from None
    if not isinstance(sample, dict):
        raise InputError(f"the record is {text.strip()[:40]!r}, not a JSON object. {advise(text)}")
    if _SURROGATE.search(text):
        _refuse_surrogates(sample)
    return sample


def _refuse_surrogates(sample: dict[str, Any]) -> None:
    """Refuses a field with half of a surrogate pair, which UTF-8 cannot store."""
    for field, value in sample.items():
        try:
            json.dumps([field, value], ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = f"\\u{ord(error.object[error.start]):x}"
            reason = f"{json.dumps(field)} holds {half}, half of a character that was cut in two. Remove it."
            raise InputError(reason, field=field) from None


def _syntax_advice(text: str, place: int) -> str | None:
    """Advice for a syntax error at `place`, if it is one of the mistakes that people often make."""
    before = text[:place].rstrip()[-1:]
    after = text[place:].lstrip()[:100]
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments. Remove this one."
    if after.startswith("```"):
        return "Remove the Markdown fence around the data."
    # Python's parser points at the comma from version 3.13, and before that at the bracket.
    if re.match(r",\s*([]}]|$)", after) or (before == "," and after.startswith(("]", "}"))):
        return "Remove the comma that nothing follows."
    if after.startswith(("'", "None", "True", "False")):
        return "It looks like Python's print of a dict. Write it with json.dumps."
    if before == "}" and after.startswith("{"):
        return "Objects need a comma between them in an array, and a line each in JSON Lines or else --format json."
    return None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The json module's hook for objects, which refuses a key that is given twice."""
    result = JsonObject(pairs)
    if len(result) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise _repeated_key(key)
            seen.add(key)
    return result


def _repeated_key(key: str) -> InputError:
    """The error for a key that appears twice in one object."""
    return InputError(f"{json.dumps(key)} appears twice in one object. Remove one of them.", field=key)


def _float(text: str) -> float:
    """The json module's hook for floats, which refuses one too large for 64 bits."""
    value = float(text)
    if math.isinf(value):
        raise InputError(f"{text[:40]} is too large for a 64-bit float. Put it in quotes.")
    return value


def _spelled_float(text: str) -> float:
    """Parses a float, as a `Spelled` if Python would write it with other digits."""
    value = _float(text)
    if repr(value) == text:
        return value
    spelled = Spelled(value)
    spelled.text = text
    return spelled


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float)
_SPELLING_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_spelled_float)
_LENIENT_DECODER = json.JSONDecoder(object_pairs_hook=JsonObject)
