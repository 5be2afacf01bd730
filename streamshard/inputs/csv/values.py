"""The type of a CSV column. It holds numbers or booleans only if no cell loses anything by that."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from streamshard.errors import InputError
from streamshard.format.schema import describe

Mask = npt.NDArray[np.bool_]

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N")
_SPACES = " \t\xa0"
_GROUPING = "\xa0\u202f\u2009'\u2019"
_WHOLE = "(?:0|[1-9][0-9]*)"
_SPECIAL = "(?i:[-+]?(?:nan|inf|infinity))"
_OTHER_MARK = {".": ",", ",": "."}


def number_pattern(mark: str) -> str:
    """The pattern of a number with this decimal mark. Digits with a leading zero are a code, and do not match."""
    grouped = f"[1-9][0-9]{{0,2}}(?:[{_OTHER_MARK[mark]}{_GROUPING}][0-9]{{3}})+"
    return f"[-+\u2212]?(?:(?:{_WHOLE}|{grouped})(?:[{mark}][0-9]+)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"


ANY_NUMBER = re.compile(f"{number_pattern('.')}|{number_pattern(',')}")
# Numbers as accountants and spreadsheets spoil them. Among numbers, they are faults and not a sign of text.
_SPOILT = r"\([0-9.,]+\)|[0-9.,]+-|#[A-Z/0]+[!?]|#{3,}|[-0-9.,]*[\x{ff0d}-\x{ff19}][\x{ff0c}-\x{ff19}0-9.,]*"


@dataclass(frozen=True)
class DecimalMark:
    """What is known about a file's decimal mark."""

    likely: str | None = None
    certain: bool = False
    comma_is_usual: bool = False  # as in a file with semicolons


@dataclass(frozen=True)
class TypedCells:
    """A column's values, and which of its cells do not fit their type."""

    values: pa.Array
    bad: Mask | None = None
    why: str = ""  # follows the bad value in a message


def declared(cells: pa.Array, name: str, kind: pa.DataType, decimal: DecimalMark) -> TypedCells:
    """The cells of a column whose type the user named, as text that is ready for a cast to that `kind`."""
    if pa.types.is_string(kind) or pa.types.is_binary(kind):
        return TypedCells(cells)
    texts = pc.utf8_trim(cells, _SPACES)
    texts = _with_nulls(texts, _is_missing(texts))
    if not _is_numeric(kind):
        return TypedCells(texts)
    mark, fits, doubt = _find_mark(texts, decimal)
    if doubt is not None:
        raise _ambiguous(texts, name, doubt)
    # The user has said that these are numbers, so a leading zero no longer shows a code.
    fits |= _matches(texts, f"-?[0-9]+[{mark}][0-9]+")
    return TypedCells(pc.if_else(fits, _respelled(texts, mark), texts))


def inferred(cells: pa.Array, name: str, known: pa.DataType, decimal: DecimalMark) -> TypedCells:
    """The cells as numbers, booleans or text, whichever they and the `known` type of earlier samples allow."""
    numeric = _is_numeric(known)
    boolean = pa.types.is_boolean(known)
    if not (numeric or boolean or pa.types.is_null(known)):
        return TypedCells(cells)
    if not boolean and (plain := _cast_if_plain(cells, decimal)) is not None:
        return TypedCells(plain)
    texts = pc.utf8_trim(cells, _SPACES)
    missing = _is_missing(texts)
    if missing.all():
        is_text = not numeric and not boolean and pc.any(pc.not_equal(texts, "")).as_py()
        return TypedCells(cells if is_text else pa.nulls(len(cells)))
    texts = _with_nulls(texts, missing)
    why = f"but earlier samples hold {describe(known)}"
    first_value = texts[int(missing.argmin())].as_py()
    if boolean or (not numeric and first_value.lower() in ("true", "false")):
        lower = pc.ascii_lower(texts)
        bad = ~missing & ~np.asarray(pc.is_in(lower, pa.array(["true", "false"])))
        return TypedCells(pc.equal(lower, "true"), bad, why) if boolean or not bad.any() else TypedCells(cells)

    if (plain := _cast_if_plain(texts, decimal)) is not None:
        return TypedCells(plain)
    mark, fits, doubt = _find_mark(texts, decimal)
    if doubt is not None and not numeric:
        raise _ambiguous(texts, name, doubt)
    if doubt is not None:
        fits = fits & ~doubt
        why = "whose decimal mark is in doubt: --decimal names it"
    respelled = _respelled(_with_nulls(texts, ~fits), mark)
    values, fits = _exact_numbers(respelled, known)
    bad = ~fits & ~missing
    if numeric or (fits.any() and not bad.any()):
        return TypedCells(values, bad, why)
    # Codes mix digits with letters, but a column of measurements does not turn into text for a few slips.
    slips = pa.types.is_floating(values.type) and bad.sum() * 20 <= fits.sum()
    if fits.any() and (slips or _matches(texts, _SPOILT)[bad].all()):
        return TypedCells(values, bad, "but the other rows hold plain numbers")
    return TypedCells(cells)


def _cast_if_plain(texts: pa.Array, decimal: DecimalMark) -> pa.Array | None:
    """The values by Arrow's cast, if every text is a number as programs write it. Most columns of numbers are."""
    filled = texts.drop_null()
    if not len(filled):
        return None
    # One match of the whole column is faster than one of each cell. No cell holds a zero byte.
    column = pc.binary_join(pa.ListArray.from_arrays([0, len(filled)], filled), "\0")

    def all_are(pattern: str) -> bool:
        return bool(_matches(column, rf"(?:{pattern})(?:\x00(?:{pattern}))*")[0])

    if all_are("0|-?[1-9][0-9]{0,14}"):
        return texts.cast(pa.int64())
    mark = decimal.likely or ("" if decimal.comma_is_usual else ".")
    if not mark or not all_are(f"-?(?:0|[1-9][0-9]{{0,14}})(?:[{mark}][0-9]+(?:[eE][-+]?[0-9][0-9]?)?)?"):
        return None
    if mark == ",":
        texts = pc.replace_substring(texts, ",", ".")
    return texts.cast(pa.float64())


def _find_mark(texts: pa.Array, decimal: DecimalMark) -> tuple[str, Mask, Mask | None]:
    """The decimal mark, the cells that are numbers with it, and those that may mean something else."""
    tried = [decimal.likely] if decimal.certain and decimal.likely else [".", ","]
    fitting = {mark: _matches(texts, f"{number_pattern(mark)}|{_SPECIAL}") for mark in tried}
    mark = max(fitting, key=lambda one: (fitting[one].sum(), one == decimal.likely))
    if mark == "," and decimal.likely == "." and not decimal.comma_is_usual:
        mark = "."
    fits = fitting[mark]
    if mark == decimal.likely:
        return mark, fits, None
    points = fits & _matches(texts, ".*[.].*")
    commas = fits & _matches(texts, ".*[,].*")
    if decimal.comma_is_usual:
        either = fits & fitting[_OTHER_MARK[mark]]
        with_mark = points if mark == "." else commas
        settled = (with_mark & ~either).any()
        doubt = (points | commas) & (not settled)
    else:
        # "3,4" may be a list as well as a number, so only "1,234.5" settles what a comma is.
        doubt = commas & (mark == "," or not points.any())
    if doubt.any() and (fits | np.asarray(texts.is_null())).all():
        return mark, fits, doubt
    return mark, fits & ~doubt, None


def _ambiguous(texts: pa.Array, name: str, doubt: Mask) -> InputError:
    """The error for the first cell whose decimal mark is in doubt."""
    row = int(doubt.argmax())
    reason = (
        f'"{name}" holds {texts[row].as_py()[:40]!r}, and the file does not show whether its decimal mark is a point '
        f"or a comma. Pass --decimal . or --decimal , or, to keep it as text, --type {name}=string."
    )
    return InputError(reason, field=name, row=row)


def _respelled(texts: pa.Array, mark: str) -> pa.Array:
    """The numbers as programs write them: with no grouping, an ASCII minus and a decimal point."""
    texts = pc.replace_substring_regex(texts, f"[{_OTHER_MARK[mark]}{_GROUPING}]", "")
    texts = pc.replace_substring(texts, "\u2212", "-")
    return pc.replace_substring(texts, mark, ".")


def _exact_numbers(texts: pa.Array, known: pa.DataType) -> tuple[pa.Array, Mask]:
    """The values of plainly written numbers, and which of them are surely numbers and keep their digits."""
    fits = np.array(texts.is_valid())
    whole = _matches(texts, "[-+]?[0-9]+")
    bare_exponent = _matches(texts, "[-+]?[0-9]+[eE][0-9]+")
    special = _matches(texts, _SPECIAL)
    measured = pa.types.is_floating(known) or (fits & ~whole & ~bare_exponent & ~special).any()
    # "1e5" may be an id, "+44" a dialling code and "Nan" a name, unless their neighbours show otherwise.
    if not measured:
        fits &= ~bare_exponent
    if not (measured or _is_numeric(known) or _matches(texts, "-.*").any()):
        fits &= ~_matches(texts, r"\+[0-9]+") & (whole.any() | ~special | _matches(texts, "NaN|nan"))
    fits &= ~_matches(texts, r"\+[0-9]{7,}")
    texts = pc.utf8_ltrim(texts, "+")
    if not (fits & ~whole).any() and not measured:
        fits &= ~_matches(texts, "-?[0-9]{20,}")
        exact = _with_nulls(texts, ~fits).cast(pa.decimal128(20, 0))
        limit = pa.scalar(2**63 - 1).cast(exact.type)
        fits &= np.asarray(pc.less_equal(pc.abs(exact), limit).fill_null(False))
        return _with_nulls(texts, ~fits).cast(pa.int64()), fits
    values = _with_nulls(texts, ~fits).cast(pa.float64())
    sizes = np.abs(values.fill_null(0).to_numpy())
    fits &= special | np.where(_matches(texts, ".*[eE].*"), np.isfinite(sizes), sizes < 2**53)
    fits &= (sizes != 0) | ~_matches(texts, ".*[1-9].*[eE].*")
    return _with_nulls(values, ~fits), fits


def _is_missing(texts: pa.Array) -> Mask:
    """Which cells are empty, or spell a missing value as "NA" does."""
    return np.asarray(pc.is_in(texts, pa.array(MISSING)))


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def _matches(texts: pa.Array, pattern: str) -> Mask:
    """Which texts match the pattern from start to end. A null does not."""
    return np.array(pc.match_substring_regex(texts, f"^(?:{pattern})$").fill_null(False))


def _with_nulls(values: pa.Array, unwanted: Mask) -> pa.Array:
    """The values with a null in place of each unwanted one."""
    return pc.if_else(unwanted, pa.scalar(None, values.type), values) if unwanted.any() else values
