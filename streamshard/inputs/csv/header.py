"""Which of a table's first rows holds the names. A row that shows no sign of being the header is refused."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from streamshard.inputs.csv.values import ANY_NUMBER, MISSING

_MOST_TITLES = 50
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
# The kinds of cell that names seldom are. The first that fits counts.
_KINDS = {
    "digits": re.compile(r"[-+.,$€£]*\d.*"),  # numbers, dates and codes
    "boolean": re.compile("true|false", re.IGNORECASE),
    "prose": re.compile(r'.*[.?!。]|(\S+\s+){4}.*|.{41,}|.*["\\;|\n].*', re.DOTALL),
    "path": re.compile(r"\S*(\.\w|@|\w\d+[^\d_])\S*"),  # also addresses and hashes
    "tag": re.compile(r"[BI]-[A-Za-z][\w-]+|__label__\S+"),  # of CoNLL and fastText
}


@dataclass(frozen=True)
class Row:
    """One of the first rows of a file. Its cells are trimmed, and it has none if a quote is not closed."""

    raw: bytes
    cells: list[str]
    line: int
    next_line: int

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def width_of(rows: Sequence[Row]) -> int:
    """The commonest number of cells; of equals, the earliest that is more than one."""
    counts = collections.Counter(len(row.cells) for row in rows if row.cells)
    return max(counts, key=lambda width: (counts[width], width > 1), default=0)


def columns_of(rows: Sequence[Row]) -> list[list[str]]:
    """The values in each column, from the rows of the usual width."""
    width = width_of(rows)
    columns = zip(*(row.cells for row in rows if len(row.cells) == width), strict=True)
    return [[cell for cell in column if cell not in MISSING] for column in columns]


def numeric_columns(rows: Sequence[Row]) -> dict[int, list[str]]:
    """The values of each column that holds only numbers, by its place."""
    columns = enumerate(columns_of(rows))
    return {place: cells for place, cells in columns if cells and all(map(ANY_NUMBER.fullmatch, cells))}


def count_titles(rows: Sequence[Row]) -> int:
    """How many rows stand above the header. Each must be unlike the table's, and a plain header must follow."""
    width = width_of(rows)
    most = max((row.filled for row in rows if len(row.cells) == width), default=0)
    # The index of pandas has no name, so a header may have one cell fewer filled than the rows.
    narrow = itertools.takewhile(lambda row: row.filled < most - (row.cells[:1] == [""]), rows[:_MOST_TITLES])
    count = len(list(narrow))
    if not count:
        return 0
    titles = rows[:count]
    header = rows[count]
    body = rows[count + 1 :]
    # A blank line sets titles apart, unless one follows the header too.
    set_apart = header.line > titles[-1].next_line and not (body and body[0].line > header.next_line)
    if not set_apart and not all(_is_title(row, header) for row in titles):
        return 0
    return count if _reads_as_names(header, body) else 0


def _is_title(row: Row, header: Row) -> bool:
    """Whether a narrow row is a comment or a title, and not a header that lacks some names."""
    if re.search(rb"^\W*#|:", row.raw):
        return True
    if row.filled != 1:
        return b", " in row.raw and has_usual_name(header.cells) and not has_usual_name(row.cells)
    if " " in row.cells[0] and not has_usual_name(row.cells):
        return True
    return has_usual_name(header.cells) and not (has_usual_name(row.cells) and row.cells[0].islower())


def doubt(first: Row, body: Sequence[Row]) -> str | None:
    """Why the row that would give the names may be something else, and the flag that says so."""
    to_skip = "If it is a title, pass --skip-lines N, the number of lines above the header."
    # Empty names before the first name are an index, as pandas writes it.
    start = next(place for place, cell in enumerate(first.cells) if cell)
    for place, (head, values) in enumerate(zip(first.cells, columns_of(body), strict=False)):
        if place > start and values and not head:
            return f"has none for column {place + 1}. Name that, or if the row is data, pass --no-header. {to_skip}"
    set_apart = len(body) > 1 and body[0].line > first.next_line and body[1].line == body[0].next_line
    if len(first.cells) == 1 and (set_apart or (width_of(body) > 1 and not has_usual_name(first.cells))):
        return f"stands apart from the rows below it. {to_skip}"
    names_follow = body and body[0].filled > 1 and all(map(_is_usual_name, filter(None, body[0].cells)))
    if names_follow and not has_usual_name(first.cells):
        return f"line {body[0].line} looks more like the header. To begin there, pass --skip-lines {body[0].line - 1}."
    if not _reads_as_names(first, [row for row in body if row.cells != first.cells]):
        return "looks like the rows below it. If it is data, pass --no-header."
    return None


def _reads_as_names(first: Row, body: Sequence[Row]) -> bool:
    """Whether something sets the row apart from the samples below it."""
    heads = [cell for cell in first.cells if cell]
    usual = [cell for cell in heads if _is_usual_name(cell)]
    if len(usual) == len(heads) or _is_from_pandas(first, body):
        return True
    columns = [(head, values) for head, values in zip(first.cells, columns_of(body), strict=False) if head]
    kinds = [(head, set(map(_kind, values))) for head, values in columns]

    # Numbers above numbers are names only if they are years, or count the columns.
    above_digits = [head for head, below in kinds if below == {"digits"}]
    numbers = [head for head in above_digits if ANY_NUMBER.fullmatch(head)]
    rising = len(numbers) > 1 and all((len(a), a) < (len(b), b) for a, b in itertools.pairwise(numbers))
    years = all(map(_YEAR.fullmatch, numbers))
    if any(head not in MISSING and _WORD.match(head) and _kind(head) != "path" for head in above_digits):
        return years or rising
    if numbers:
        return years and (rising or bool(usual))

    repeated = any(head in values and head not in usual for head, values in columns)
    if repeated or any(_kind(head) in below - {"name"} for head, below in kinds):
        return False
    if 2 * len(usual) >= len(heads) or all(len(head) == 1 and head.isalpha() for head in heads):
        return True
    # A capitalised word above prose may be a short sentence, as in "Hello,Hallo".
    unlike = [head for head, below in kinds if below and "name" not in below]
    return all(_kind(head) == "name" for head in heads) and not all(map(str.istitle, unlike))


def _is_from_pandas(first: Row, body: Sequence[Row]) -> bool:
    """Whether the row has no name above an index that counts the rows, or numbers columns of fractions from 0."""
    index = [row.cells[0] for row in body if row.cells]
    if len(index) > 1 and not first.cells[0] and _counts_from_zero(index):
        return True
    heads = first.cells if first.cells[0] else first.cells[1:]
    fractions = [cells for cells in numeric_columns(body).values() if all("." in cell for cell in cells)]
    return _counts_from_zero(heads) and len(fractions) > 1


def _counts_from_zero(cells: list[str]) -> bool:
    return cells == [str(number) for number in range(len(cells))]


def line_of_units(body: Sequence[Row], places: Sequence[int]) -> int | None:
    """The line of the body's first row, if it has words such as units above the numbers in the columns at `places`.

    Read as a sample, such a row would turn those columns into text.
    """
    if len(body) < 3 or len(body[0].cells) < width_of(body[1:]):
        return None
    row = body[0]
    cells = [row.cells[place] for place in numeric_columns(body[1:]) if place in places]
    words = [cell for cell in cells if cell not in MISSING]
    if not words or any(re.match("[-+.,]*[0-9]|(?i:-?(nan|inf))", word) for word in words):
        return None
    alone = len(words) == row.filled < len(row.cells) - 1
    return row.line if len(words) > 1 or alone or words[0].startswith(("(", "[")) else None


def names_of(heads: Sequence[str]) -> tuple[str, ...]:
    """The header's cells as field names. Empty and repeated ones get a number."""
    names: dict[str, None] = {}
    written = set(heads)
    repeats = collections.Counter[str]()
    for place, head in enumerate(heads, 1):
        name = stem = head or f"column_{place}"
        while name in names or (name != head and name in written):
            repeats[stem] += 1
            name = f"{stem}_{repeats[stem] + 1}"
        names[name] = None
    return tuple(names)


def _kind(cell: str) -> str:
    """The first of `_KINDS` that the cell fits, or else "name"."""
    return next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(cell[:100])), "name")


def has_usual_name(cells: Sequence[str]) -> bool:
    """Whether any of the cells is a common name for a column."""
    return any(map(_is_usual_name, cells))


def _is_usual_name(cell: str) -> bool:
    """Whether the cell is a common name for a column, or ends in one as `userId` and `review_text` do."""
    if _kind(cell) != "name" or cell.count(" ") > 1 or re.search(" [0-9]", cell):
        return False
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", cell)
    return bool(words and _USUAL_NAME.fullmatch(words[-1].lower()))
