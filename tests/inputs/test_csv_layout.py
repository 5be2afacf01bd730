"""No guess about a table's header, delimiter or quotes loses, merges or changes a row."""

import csv
import gzip
import io
import random
import subprocess
import sys
import warnings

import pytest

import streamshard as ss
from tests.full import cases, slow
from tests.inputs.converting import converted


@pytest.fixture
def read(tmp_path):
    """Gives the samples of files with these contents, and the warnings as one text."""

    def read(*contents, suffix="csv", **options):
        paths = [tmp_path / f"{number}.{suffix}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(gzip.compress(content.encode()) if suffix.endswith("gz") else content.encode())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = list(converted(paths, tmp_path, **options))
        return found, "\n".join(str(one.message) for one in caught)

    return read


def unquoted(texts, delimiter="\t", count=300):
    """A table whose writer knew no quoting, with these texts in these rows, and its samples."""
    rows = [{"id": n, "sentence": texts.get(n, f"plain sentence {n}"), "label": n % 2} for n in range(count)]
    return "".join(delimiter.join(map(str, row)) + "\n" for row in [rows[0], *map(dict.values, rows)]), rows


STRAYS = {
    "early pair": {1: '"We stay.', 3: 'That is final."'},
    "late pair": {250: '"We stay.', 253: 'That is final."', 260: '"Good night."'},
    "pair around all": {0: '"We stay.', 299: 'That is final."'},
    "never closed": {250: '"We stay.'},
    "alone": {210: '"', 211: '"'},
    "proof after": {1: '"Good night."', 290: 'a 5" disk'},
    "proof and pair": {1: '"Hi" she said', 220: '"We stay.', 221: 'Go."', 230: 'an empty ""'},
}


@pytest.mark.parametrize("suffix", ["tsv", pytest.param("tsv.gz", marks=slow)])
@pytest.mark.parametrize("case", STRAYS)
def test_unquoted_tsv_keeps_its_quotes_wherever_they_are(read, case, suffix):
    content, rows = unquoted(STRAYS[case])
    assert read(content, suffix=suffix)[0] == rows


@pytest.mark.parametrize("case", STRAYS)
def test_quote_none_keeps_the_quotes_of_csv(read, case):
    content, rows = unquoted(STRAYS[case], ",")
    assert read(content, quote="none") == (rows, "")


def test_quotes_far_down_are_refused_even_when_bad_rows_are_skipped(read):
    content, rows = unquoted({9000: '"We stay.', 9900: 'Go."'}, count=10_000)
    with pytest.raises(ss.InputError, match=r"line 9002: .*takes in.*--quote none"):
        read(content, suffix="tsv", on_error="skip")
    assert read(content, suffix="tsv", quote="none")[0] == rows


def test_a_broken_row_between_stray_quotes_is_not_swallowed(read):
    content, _ = unquoted({250: '"We stay.', 255: "one\ttoo many", 260: 'Go."'})
    with pytest.raises(ss.InputError, match=r"line 252: .*--quote none"):
        read(content, suffix="tsv")


@pytest.mark.parametrize("title", ["Prices\n", "Prices of May,\n,\n", "# a\n# b\n\n"], ids=ascii)
def test_a_title_is_left_out_and_named(read, title):
    found, told = read(title + "id,n\n1,2\n")
    line = title.count("\n") + 1
    assert found == [{"id": 1, "n": 2}]
    assert f"above the header at line {line} is left out" in told


WRAPPED = {9: '"one\ntwo, three"'}


@pytest.mark.parametrize(
    ("content", "suffix", "reason", "flags", "count"),
    [
        (unquoted(STRAYS["late pair"], ",")[0], "csv", "line 252: .*takes in.*--quote none", {"quote": "none"}, 300),
        (unquoted(STRAYS["late pair"] | {9: '"a, b"'}, ",")[0], "csv.gz", "line 252: .*takes in", {"quote": '"'}, 297),
        (unquoted(STRAYS["late pair"] | WRAPPED, ",")[0], "csv", "line 253: .*takes in", {"quote": '"'}, 297),
        (unquoted({20: '"We stay.', 21: 'Go."'} | WRAPPED, ",")[0], "csv", "line 23: .*takes in", {"quote": '"'}, 299),
        (unquoted({20: '"We stay.', 21: 'Go."'} | WRAPPED)[0], "tsv", "line 23: .*takes in", {"quote": '"'}, 299),
        ('text,label\n"a\nb",x\n"We stay.,x\nno,y\nGo.",x\n', "csv", "line 4: .*takes in", {"quote": '"'}, 2),
        (unquoted({280: '"Good night."'})[0], "tsv", "line 282: .*two ways", {"quote": "none"}, 300),
        ("Preise\nware,preis\nTee,2\n", "csv", "line 1: .*title.*--skip-lines", {"skip_lines": 1}, 1),
        (unquoted({7: '"a, b"'})[0], "tsv", "line 9: .*can be read in two ways", {"quote": '"'}, 300),
        ('text\n"We stay.\nno\nGo."\n', "tsv", "line 2: .*takes in", {"quote": "none"}, 3),
        ("text\n" + "a\n" * 30 + '"We stay.\nno\nGo."\n', "csv", "line 32: .*takes in", {"quote": "none"}, 33),
        ("'id','text'\n1,'a'\n", "csv", "single quotes.*--quote", {"quote": "'"}, 1),
        ("# made by x, y\ntext,label\nfoo,a\n", "csv", "line 2 looks more like.*--skip-lines 1", {"skip_lines": 1}, 1),
        ("last, first;age\nDoe, J;3\n", "csv", "--delimiter", {"delimiter": ";"}, 1),
        ("a;b\n1\n2;3;4\n5;6;7;8\n", "csv", "--delimiter", {"delimiter": ",", "skip_lines": 0}, 3),
        ("id,,\nred,hi,x\ngreen,yo,3\n", "csv", "line 1: .*none for column 2.*--skip-lines 0", {"skip_lines": 0}, 2),
        ("id,,\nred,hi,x\ngreen,yo,3\n", "csv", "--no-header", {"no_header": True}, 3),
        ("id,,n\nred,hi,1\ngreen,yo,3\n", "csv", "none for column 2.*--skip-lines 0", {"skip_lines": 0}, 2),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_doubt_is_refused_until_its_flag_settles_it(read, content, suffix, reason, flags, count):
    with pytest.raises(ss.InputError, match=reason):
        read(content, suffix=suffix)
    assert len(read(content, suffix=suffix, **flags)[0]) == count


@pytest.mark.parametrize(
    "content",
    [
        "ham\tAre we still on for six?\nspam\tClaim your prize now!\n",
        "ham\tOk\nspam\tClaim your prize now!\nham\tSee you there.\n",
        "Go.\tVa !\nRun!\tCours !\n",
        "apple\tred\npear\tgreen\n",
        "Ann Lee\tParis\nBob Ray\tRome\n",
        "img_001.jpg\tcat\nimg_002.jpg\tdog\n",
        "2024-01-02\tsun\n2024-01-03\train\n",
        "text 0\tham\ntext 1\tspam\n",
        "007\tBond\n008\tBill\n",
        "NA\t5\n1\t2\n",
        "\t5\n1\t2\n3\t4\n",
        "0\t1\n1\t0\n",
        "Rome\t1990\nOslo\t800\n",
        "true\tyes\nfalse\tno\n",
        "1\t2\n",
        "Hello\tHallo\nWhere is the station?\tWo ist der Bahnhof?\nIt rains all day.\tEs regnet viel.\n",
    ],
    ids=ascii,
)
def test_a_first_row_that_looks_like_data_is_refused(read, content):
    with pytest.raises(ss.InputError, match=r"line 1: the row would give the names.*--no-header.*--skip-lines 0"):
        read(content, suffix="tsv")
    assert read(content, suffix="tsv", skip_lines=0)[1] == ""
    found, told = read(content, suffix="tsv", no_header=True)
    assert (len(found), told) == (content.count("\n"), "")


@pytest.mark.parametrize(
    "content",
    [
        "text,label\nfine,good\ntext,bad\n",
        "question,answer\nWhy is it so?,Nobody knows.\n",
        "frage,antwort\nWarum ist das so?,Keiner weiß es.\n",
        "en,fr\nGo.,Va !\n",
        "First Name,City\nAnn Lee,Paris\n",
        "How old are you?,land\n31,ch\n",
        "land,2019,2020\nch,1,2\n",
        "label,0,1,2\n7,0,0,9\n",
        ",text\n0,hi\n1,ho\n",
        "a,b\nx,y\n",
        '\n\nid,text\n1,"one\ntwo, three"\n\n',
        'text\n"one\ntwo"\n""\n',
        'id\ttext\n1\t"one\ntwo\tthree"\n',
        '"id"\t"text"\n1\t"hi"\n',
        'id\ttext\n1\t"say ""hi"""\n2\t"ho"\n',
        'id\ttext\n1\tsay "hi"\n2\t"ho"\n',
        'id\ttext\n1\t"one\n\n\n\ntwo"\n',
        "Zeit,Wie alt bist du?\n2024-01-02,jung\n",
        "id;price\n1;2,5\n",
        "id,text\n",
        "Frage,Antwort\nWarum ist das so?,Keiner weiß es.\n",
        "Timestamp,How did you hear of us?\n2024-01-01,A friend told me.\n",
        "English,German\nHello,Hallo\n",
        "en,de\ncat,katze\n",
        ",fruit,hue\n0,pear,green\n1,plum,blue\n",
        ",name,score\n17,Ann,0.5\n3,Bob,1.5\n",
        ",,n\na,x,1\na,y,2\n",
        ",0,1\n0,5,6\n1,7,8\n",
        "0,1,2\n0.5,1.5,2.5\n",
        "id,,text,\n1,,a,\n",
        'text,label\n"Hi, Bob\nsee you",ham\n',
        'id,text\n1,"Roses are red,\nviolets, blue,\nand so, you"\n',
        "id\ttext\n" + '1\t"a, b"\n2\tc\n' * 5,
    ],
    ids=ascii,
)
def test_a_well_formed_table_needs_no_flag(read, content):
    assert read(content)[1] == ""


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("name,note\nred,hi,x\ngreen,yo,3\nblue,ho,4\n", 2),
        ("name,note\nred,hi,x\ngreen,yo\nblue,ho\n", 2),
        ("name,note\nred,hi\ngreen,yo,x\nblue,ho,4\ngrey,he,5\npink,hu,6\n", 3),
        ("name,note\nred,hi,x,y\ngreen,yo,3,4\nblue,ho,4,5\n", 2),
        ("# Colours\nname,note\nred,hi,x\ngreen,yo,3\nblue,ho,4\n", 2),
        ("a,b,c\nred,hi,x,y,z\ngreen,yo,3,4,5\nblue,ho,4,5,6\n", 2),
        ("name,note,n\nred,hi\ngreen,yo,3\nblue,ho,4\n", 2),
        ("name,n\nred,1\ngreen,2\nExported today\n", 4),
    ],
    ids=ascii,
)
def test_a_row_of_another_width_is_an_error_and_never_the_header(read, content, line):
    with pytest.raises(ss.InputError, match=f"line {line}: the row has . cell"):
        read(content)


def test_a_file_that_lacks_the_header_of_the_others_is_refused(read):
    files = "a,b\nx,y\n", "zork,blip\nWhy so?,Just so.\n"
    with pytest.raises(ss.InputError, match=r"1\.csv line 1: .*0\.csv has others.*--skip-lines 0"):
        read(*files)
    assert len(read(*files, skip_lines=0)[0]) == len(read(files[0], "name,title\nx,y\n")[0]) == 2
    assert read("id,text\n1,a\n", "text,id,n\nb,2,3\n")[1] == ""


def test_of_several_bad_files_the_first_is_named_however_long_it_takes_to_judge(read):
    fenced = "```\nid,text\n1,a\n"
    with pytest.raises(ss.InputError, match=r"/0\.csv line 1: .*code fence"):
        read(fenced + '2,"b, c"\n' * 50_000, *[fenced] * 8)


def test_a_guess_about_many_files_gives_one_warning(read):
    told = read(*["Prices\nid,n\n1,2\n"] * 12)[1].splitlines()
    assert len(told) == 1
    assert "11 more of the files" in told[0]


def test_only_spaces_outside_quotes_are_padding(read):
    assert read('a, b\nx, "  y"\n')[0] == [{"a": "x", "b": "  y"}]
    assert read('"a, b",c\n x, y\n', skip_lines=0)[0] == [{"a, b": " x", "c": " y"}]


def test_without_a_header_an_empty_first_value_is_a_row(read):
    assert read('""\nx\n', no_header=True) == ([{"column_1": ""}, {"column_1": "x"}], "")


def test_the_quote_can_be_named(tmp_path):
    (path := tmp_path / "a.csv").write_text("id,text\n1,'it''s, \"a\"\nb'\n")
    assert list(converted(path, tmp_path, quote="'")) == [{"id": 1, "text": 'it\'s, "a"\nb'}]
    (path := tmp_path / "a.tsv").write_text('id\ttext\n1\t"a\n2\tb"\n')
    assert list(converted(path, tmp_path, quote='"')) == [{"id": 1, "text": "a\n2\tb"}]
    assert list(converted(path, tmp_path, quote="none")) == [{"id": 1, "text": '"a'}, {"id": 2, "text": 'b"'}]


def test_the_command_prints_a_guess_once(tmp_path):
    (path := tmp_path / "a.csv").write_text("Prices\nid,n\n1,2\n")
    command = [sys.executable, "-m", "streamshard", "convert", path, "-o", tmp_path / "out"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert printed.count("a.csv: what stands above") == printed.count("Warning: ") == 1


def written(draw):
    """A table in some dialect: its text, its suffix, its rows of cells, and the options that describe it."""
    delimiter, quote = draw.choice(",,\t\t\t;|"), draw.choice(['"', '"', '"', "", "", "'"])
    atoms = ["a", "Bé", "word", " ", "7", ".", '"', '"', "'", "\\", "#", ",", ";", "\t", "|", "\n", "\r\n"]
    atoms = [one for one in atoms if quote or one not in (delimiter, "\n", "\r\n")]
    atoms, rare = draw.sample(atoms, draw.randrange(2, len(atoms))), draw.choice([1, 0.1, 0.01])

    def cell():
        if draw.random() > rare:
            return f"some plain words {draw.randrange(9)}."
        edges = draw.choices(["", "", '"'], k=2)
        return edges[0] + "x".join(draw.choices(atoms, k=draw.randrange(2, 4))) + edges[1]

    names = ["text", "label", "note", "title"][: draw.randrange(1, 5)]
    rows = [[cell() for _ in names] for _ in range(draw.choice([1, 3, 20, 260]))]
    header, end, text = draw.random() < 0.8, draw.choice(["\n", "\r\n"]), io.StringIO()
    for row in [names] * header + rows:
        if quote:
            habit = csv.QUOTE_MINIMAL if len(rows) != 20 else csv.QUOTE_ALL
            csv.writer(text, delimiter=delimiter, quotechar=quote, quoting=habit).writerow(row)
            text.seek(text.tell() - 2)
            text.truncate()
        else:
            text.write(delimiter.join(row))
        text.write(end)
    suffix = ("tsv" if delimiter == "\t" else "csv") + draw.choice(["", "", ".gz"])
    return text.getvalue(), suffix, rows, {"delimiter": delimiter, "quote": quote or "none", "no_header": not header}


@pytest.mark.parametrize("seed", range(cases(8)))
def test_tables_in_many_dialects_come_back_exactly_or_are_refused(read, seed):
    draw, exact = random.Random(seed), 0
    for _ in range(25):
        content, suffix, rows, flags = written(draw)
        found, told = read(content, suffix=suffix, skip_lines=0, **flags)
        assert [list(row.values()) for row in found] == rows or all(cell[0] == " " for row in rows for cell in row[1:])
        try:
            found, told = read(content, suffix=suffix)
        except ss.InputError:
            continue
        same = [list(row.values()) for row in found] == rows
        exact += same
        assert same or told or found in literal_readings(content, flags)
    assert exact > 5


def literal_readings(content, flags):
    """What is right for a file that does not show its writer's quoting.

    Single quotes are text until a flag says otherwise, and double quotes around a CSV cell mean what the standard says.
    """
    if flags["quote"] == '"' or (flags["quote"], flags["delimiter"]) == ("none", "\t"):
        return []
    habits = [csv.QUOTE_MINIMAL] + [csv.QUOTE_NONE] * (flags["delimiter"] == "\t")
    return [
        list(csv.DictReader(io.StringIO(content, newline=""), delimiter=flags["delimiter"], quoting=habit))
        for habit in habits
    ]


@pytest.mark.parametrize("first", ["EU\tB-ORG", "Paris\tB-LOCATION", "Time\tB-person"])
def test_a_first_row_with_a_tag_is_not_taken_for_names(tmp_path, first):
    (path := tmp_path / "tags.tsv").write_text(f"{first}\nrejects\tO\nGerman\tB-MISC\ncall\tO\n")
    with pytest.raises(ss.InputError, match="--no-header"):
        ss.convert(path, tmp_path / "out", workers=0)
