"""Which of a table's first rows holds the names, and how sure that is."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from streamshard.inputs.csv.values import MISSING, number

ANY_NUMBER = re.compile(f"{number('.')}|{number(',')}")
_YEAR = re.compile("(19|20)[0-9][0-9]")
_WORD = re.compile(r"(?!(?i:-?nan|-?inf)$)\W*[^\W\d]")
# Above a column of single words, only its meaning shows that a word is a name.
_USUAL_NAME = re.compile(
    "(address|age|answer|article|audio|author|body|caption|category|chosen|city|class|code|col|colou?r|column|comment|"
    "completion|content|context|count|country|data|date|description|doc|document|domain|email|feature|field|file|"
    "filename|first|gender|group|hypothesis|id|idx|image|index|input|instruction|intent|item|key|kind|label|lang|"
    "language|last|link|message|name|note|number|output|path|premise|price|product|prompt|query|question|rejected|"
    "response|review|role|score|sentence|sentiment|source|speaker|split|src|state|status|subject|summary|tag|target|"
    "term|text|tgt|time|title|token|topic|transcript|translation|tweet|type|url|user|value|word|year|"
    "abstract|action|anchor|assistant|brand|choice|claim|command|company|correction|definition|dialogue|emotion|"
    "entity|evidence|example|explanation|filepath|genre|head|headline|highlight|intro|joke|keyword|lemma|line|"
    "location|lyric|meaning|option|original|paragraph|paraphrase|passage|person|phrase|place|post|problem|quote|"
    "rating|reason|reference|region|relation|reply|request|result|sequence|smile|solution|statement|story|system|"
    "tail|task|timestamp|transcription|utterance|"
    # Languages, which head the columns of translations, and the commonest names in some of them.
    "ar|cs|de|en|es|fi|fr|ja|ko|nl|pl|pt|ro|ru|sv|tr|uk|vi|zh|arabic|chinese|deutsch|dutch|english|french|german|"
    "hindi|italian|japanese|korean|portuguese|russian|spanish|turkish|"
    "antwort|beschreibung|frage|kategorie|satz|titel|nom|texte|titre|nombre|pregunta|respuesta|texto|domanda|nome|"
    "risposta|testo|pergunta|resposta)s?"
)
# The ways in which a cell may be written. The first that fits counts.
_DATA_STYLES = (
    r"[-+.,$€£]*\d.*",  # numbers, dates and codes
    r"(?i:true|false)",
    r'.*[.?!。]|(\S+\s+){4}.*|.{41,}|.*["\\;|\n].*',  # prose
    r"\S*(\.\w|@|\w\d+[^\d_])\S*",  # paths, addresses and hashes
    r"[BI]-[A-Za-z][\w-]+|__label__\S+",  # the tags of CoNLL and fastText
)
_NAME_STYLES = (r".*\s.*", r".*\d", r".*(_|[a-z][A-Z]).*", r"[A-Z]+", r"[A-Z].*", r"[\x00-\x7f]*", r".*")
_STYLE = re.compile("|".join(f"(?P<s{n}>{one})" for n, one in enumerate(_DATA_STYLES + _NAME_STYLES)), re.DOTALL)


@dataclass(frozen=True)
class Row:
    """One of the first rows of a file. Its cells are trimmed."""

    raw: bytes
    cells: list[str]
    line: int
    next_line: int
    broken: bool

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def width_of(rows: Sequence[Row]) -> int:
    """The commonest number of cells; of equals, the earliest that is more than one."""
    counts = collections.Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width > 1), default=0)


def numeric_columns(rows: Sequence[Row]) -> dict[int, list[str]]:
    """The cells of each column that holds only numbers, by its place."""
    width = width_of(rows)
    columns = zip(*(row.cells for row in rows if len(row.cells) == width), strict=True)
    present = ([cell for cell in column if cell not in MISSING] for column in columns)
    return {place: cells for place, cells in enumerate(present) if cells and all(map(ANY_NUMBER.fullmatch, cells))}


def header_row(rows: Sequence[Row]) -> int:
    """The place of the header. Rows above it must be narrower than the table, and be set apart in some other way."""
    width = width_of(rows)
    most = max(row.filled for row in rows if len(row.cells) == width)
    for least in (most, most - 1):
        place = next(place for place, row in enumerate(rows) if row.filled >= least)
        if not 0 < place <= 50 or least < 2:
            continue
        above, header, below = rows[:place], rows[place], rows[place + 1 :]
        titled = all(row.filled == 1 and row.cells[0] for row in above)
        apart = header.line > above[-1].next_line and not (below and below[0].line > header.next_line)
        if any(map(ANY_NUMBER.fullmatch, header.cells)):
            if titled and apart and not ANY_NUMBER.fullmatch(header.cells[0]):
                return place
            continue
        if not apart and _may_be_header(above[-1], width):
            # The rows below it are then too long, which is an error. Passing over it would lose one of them.
            return rows.index(above[-1]) if all(row.filled == 1 for row in above[:-1]) else 0
        worded = titled and re.search("[ #:]", above[0].cells[0]) and b", " not in header.raw
        over_numbers = any(
            header.cells[column : column + 1] not in ([one] for one in MISSING) for column in numeric_columns(below)
        )
        if apart or over_numbers or (worded and all(len(row.cells) == width for row in below)):
            return place
    return 0


def may_be_sparse_header(above: Row, header: Row, body: Sequence[Row]) -> bool:
    """Whether a row that was taken for a title may be the header, with the first sample right below it."""
    if header.line > above.next_line or not all(re.fullmatch(r"\w*", cell) for cell in above.cells):
        return False
    words_over_numbers = [
        place for place in numeric_columns(body) if any(map(_WORD.match, header.cells[place : place + 1]))
    ]
    return not has_usual_name(header.cells) and (has_usual_name(above.cells) or len(words_over_numbers) < 2)


def objection(first: Row, body: Sequence[Row], numeric: dict[int, list[str]]) -> str | None:
    """Why the row is too unlikely a header to go on with, if it is."""
    sparse = first.cells[0] and 2 * first.filled <= len(first.cells)
    apart = len(body) > 1 and body[0].line > first.next_line and body[1].line == body[0].next_line
    like_title = (sparse and body and body[0].filled >= 2 * first.filled) or (apart and len(first.cells) == 1)
    if like_title and not any(map(ANY_NUMBER.fullmatch, body[0].cells)):
        return "the row looks like a title. Pass --skip-lines N, the number of lines above the header."
    heads = [first.cells[column] for column in numeric if column < len(first.cells)]
    if not heads or not all(map(ANY_NUMBER.fullmatch, heads)):
        return None
    counted = len(heads) > 1 and heads == [str(place) for place in range(len(heads))]
    years = all(_YEAR.fullmatch(cell) for cell in heads) and not any(
        _YEAR.fullmatch(cells[0]) for cells in numeric.values()
    )
    return None if counted or years else "the row holds numbers, like those below it. If it is data, pass --no-header."


def names_of(heads: Sequence[str]) -> tuple[str, ...]:
    """The header's cells as field names. Empty and repeated ones get a number."""
    names, written = dict[str, None](), set(heads)
    repeats = collections.Counter[str]()
    for place, head in enumerate(heads, 1):
        name = stem = head or f"column_{place}"
        while name in names or (name != head and name in written):
            repeats[stem] += 1
            name = f"{stem}_{repeats[stem] + 1}"
        names[name] = None
    return tuple(names)


def _may_be_header(row: Row, width: int) -> bool:
    """Whether a row above a wider one reads as names, and not as a title, a comment or a key with its value."""
    plain = not re.search(rb"^\W*#|, |:", row.raw) and not any(map(ANY_NUMBER.fullmatch, row.cells))
    return row.filled > 1 and (has_usual_names(row) or (plain and (row.filled > 2 or width <= 3)))


def looks_like_data(first: Row, body: Sequence[Row]) -> bool:
    """Whether the row that gives the names may as well be a sample, since too little sets it apart from the rest."""
    numeric = numeric_columns(body)
    heads = {place: cell for place, cell in enumerate(first.cells) if cell}
    columns = {place: {value for row in body for value in row.cells[place : place + 1] if value} for place in heads}
    # "text 0" above "text 1" is no name.
    if any(
        _stem(cell) != cell and _is_name(cell) and _stem(cell) in map(_stem, columns[at]) for at, cell in heads.items()
    ):
        return True
    usual = [cell for cell in heads.values() if _is_usual(cell)]
    if len(usual) == len(heads) or _is_from_pandas(first, body, numeric):
        return False
    # A form's export has questions for names, and "Timestamp" above its dates.
    if any(cell in usual and set(map(_style, columns[place])) == {0} for place, cell in heads.items()):
        return False
    numbers = [cell for place, cell in heads.items() if place in numeric and ANY_NUMBER.fullmatch(cell)]
    years = all(map(_YEAR.fullmatch, numbers))
    ordered = len(numbers) > 1 and all((len(a), a) < (len(b), b) for a, b in itertools.pairwise(numbers))
    if any(place in numeric and cell not in MISSING and _WORD.match(cell) for place, cell in heads.items()):
        return not (years or ordered)
    if years and (ordered or (numbers and usual)):
        return False
    apart = over_digits = alike = False
    for place, cell in heads.items():
        below, styles = columns[place], set(map(_style, columns[place]))
        alike |= (cell in below and cell not in usual) or (_style(cell) in styles and not _is_name(cell))
        apart |= bool(below) and _style(cell) not in styles
        over_digits |= styles == {0} and _is_name(cell)
    if alike or over_digits:
        return alike
    apart &= all(map(_is_name, heads.values())) and not _may_be_short_sentences(heads, columns)
    lettered = all(len(cell) == 1 and cell.isalpha() for cell in heads.values())
    return not (apart or lettered or 2 * len(usual) >= len(heads))


def _is_from_pandas(first: Row, body: Sequence[Row], numeric: dict[int, list[str]]) -> bool:
    """Whether the row has no name above an index that counts the rows, or numbers columns of fractions from 0."""
    if len(body) > 1 and not first.cells[0] and [row.cells[0] for row in body] == list(map(str, range(len(body)))):
        return True
    heads = first.cells if first.cells[0] else first.cells[1:]
    is_counted = len(heads) > 1 and heads == list(map(str, range(len(heads))))
    return is_counted and sum(all("." in cell for cell in cells) for cells in numeric.values()) > 1


def _may_be_short_sentences(heads: dict[int, str], columns: dict[int, set[str]]) -> bool:
    """Whether the cells are capitalised words, as `Hello,Hallo` is, above sentences, and none is known as a name."""
    if not all(re.fullmatch(r"[A-Z][^\W\dA-Z_]+( [^\W\dA-Z_]+)*", cell) for cell in heads.values()):
        return False
    if any(_USUAL_NAME.fullmatch(word.lower()) for cell in heads.values() for word in cell.split()):
        return False
    return all(2 * sum(" " in cell and cell[0].isupper() for cell in below) > len(below) for below in columns.values())


def unnamed_column(first: Row, body: Sequence[Row]) -> int | None:
    """The place of a column with values and no name. Those before the first name are an index, as pandas writes it."""
    start = next(place for place, cell in enumerate(first.cells) if cell)
    empty = (place for place, cell in enumerate(first.cells) if place > start and not cell)
    return next((place for place in empty if any(any(row.cells[place : place + 1]) for row in body)), None)


def has_usual_name(cells: Sequence[str]) -> bool:
    return any(map(_is_usual, cells))


def has_usual_names(row: Row) -> bool:
    return row.filled > 1 and all(_is_usual(cell) for cell in row.cells if cell)


def _stem(cell: str) -> str:
    return re.sub("[0-9]+", "#", cell)


def _style(cell: str) -> int:
    found = _STYLE.fullmatch(cell[:100])
    assert found and found.lastgroup
    return int(found.lastgroup[1:])


def _is_name(cell: str) -> bool:
    return cell not in MISSING and _style(cell) >= len(_DATA_STYLES)


def _is_usual(cell: str) -> bool:
    """Whether the cell is a common name for a column, or ends in one as `userId` and `review_text` do."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", cell) if _is_name(cell) and cell.count(" ") < 2 else []
    return bool(words and _USUAL_NAME.fullmatch(words[-1].lower()))
