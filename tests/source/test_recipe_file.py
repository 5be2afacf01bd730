"""A recipe in YAML is the recipe in Python, or is refused with its line."""

import datetime
import itertools
import pickle
import shutil
import tracemalloc

import pytest

import streamshard as ss
from tests.datasets import write_samples

RECIPE = """\
sources:
  no: data
  2024:
    url: ./data
    where: [score, ">", 3]
    select: [tokens, score, lang, day]
    truncate: 5
by: samples
max_passes: {no: 1e3}
phases:
  - steps: 1_0
    weights: &first
      no: 8
      2024: 2.5
  - tokens: 5e2
    ramp: 2
    batch_size: 2
    weights: {<<: *first, no: 0}
"""


def sample(n):
    day = datetime.date(2024, 1, 1 + n % 28)
    return {"tokens": [n + 1] * (1 + n % 9), "score": n % 7, "lang": ["en", "no", "007"][n % 3], "day": day}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    write_samples(folder / "data", map(sample, range(84)), index=["score", "lang", "day"])
    return folder


def load(folder, text):
    (folder / "recipe.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return ss.Recipe.load(folder / "recipe.yaml")


def state_of(recipe):
    return ss.Dataset(recipe, batch_size=4).state_dict(step=12)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_gives_the_run_that_python_gives(folder, encoding, newline):
    data = ss.open(folder / "data")
    phases = [
        ss.Phase(steps=10, weights={"no": 8, "2024": 2.5}),
        ss.Phase(tokens=500, ramp=2, batch_size=2, weights={"no": 0, "2024": 2.5}),
    ]
    sources = {"no": data, "2024": data.where("score", ">", 3).truncate(5)}
    expected = ss.Recipe(sources, phases, by="samples", max_passes={"no": 1000})
    recipe = pickle.loads(pickle.dumps(load(folder, RECIPE.replace("\n", newline).encode(encoding))))
    assert (recipe.names, recipe.phases, recipe.max_passes) == (["no", "2024"], tuple(phases), {"no": 1000})
    assert state_of(recipe) == state_of(expected)


def test_paths_count_from_a_remote_file_too(folder, served):
    shutil.copytree(folder / "data", served.folder / "data")
    (served.folder / "runs").mkdir()
    (served.folder / "runs/a.yaml").write_text(RECIPE.replace("./data", "data").replace(": data", ": ../data"))
    assert state_of(ss.Recipe.load(f"{served.url}/runs/a.yaml")) == state_of(load(folder, RECIPE))


@pytest.mark.parametrize(
    ("where", "keeps"),
    [
        ("score>=5", lambda one: one["score"] >= 5),
        ("lang != no", lambda one: one["lang"] != "no"),
        ("lang not in [007, 'en']", lambda one: one["lang"] == "no"),
        ("[lang, ==, 007]", lambda one: one["lang"] == "007"),
        ("[score, in, [1, 2]]", lambda one: one["score"] in (1, 2)),
        ("day < 2024-01-05", lambda one: one["day"].day < 5),
        ("{field: _length, op: <, value: 3}", lambda one: len(one["tokens"]) < 3),
        ("[score > 1, score < 4, lang == en]", lambda one: 1 < one["score"] < 4 and one["lang"] == "en"),
        ("[[score, <, 4], [lang, '!=', en]]", lambda one: one["score"] < 4 and one["lang"] != "en"),
    ],
)
def test_each_form_of_where_keeps_the_right_samples(folder, where, keeps):
    recipe = load(folder, f"sources:\n  a:\n    url: data\n    where: {where}\nphases: [{{steps: 1}}]")
    assert [one["tokens"][0] - 1 for one in recipe.sources["a"]] == [n for n in range(84) if keeps(sample(n))]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("by:", "bye:", "8: There is no key 'bye'"),
        ("by: samples", "by: rows", "8: by must be"),
        ("ramp:", "rump:", "16: There is no key 'rump'"),
        ("ramp: 2", "tokens: 2", "16: 'tokens' is given twice"),
        ("ramp: 2", "steps: 2", "15: A phase needs its length"),
        ("1_0", "10,000", "11: steps must be a whole number"),
        ("2024: 2.5", "2025: 2.5", "14: weights names '2025'"),
        ("2024: 2.5", "2024: -1", "14: The weight of '2024' is -1"),
        ("2024: 2.5", "2024: 0", "18: phases.1.: "),
        ("{<<: *first, no: 0}", "", "18: weights is empty"),
        ("{no: 1e3}", "{yes: 1}", "9: max_passes names 'yes'"),
        ("{no: 1e3}", "0.1", "9: The source 'no' would exceed"),
        ("batch_size: 2", "batch_size: 0", "15: phases.1.: batch_size must be"),
        ("no: data", "no:", "2: The source 'no' needs the path"),
        ("no: data", "no: missing", "2: .*missing"),
        ("    url: ./data\n", "", "3: The key 'url' is missing"),
        ('">", 3', '">", 30', "5: No sample has"),
        ('">"', ">", "5: This is not valid YAML.*in quotes"),
        ('">"', "!=", "5: .*in quotes"),
        ('[score, ">", 3]', "lang != en and score > 3", "5: .* is not one value"),
        ("[tokens,", "[token,", "6: There is no field 'token'"),
        ("    truncate", "\ttruncate", "7: .*not tabs"),
        ("by: samples", "by: !!python/name:os.getcwd", "8: A recipe has no tags"),
        ("by: samples", "by: &a [*a]", "8: A recipe may nest"),
        ("by: samples", "by: " + "[" * 50, "8: A recipe may nest"),
        (RECIPE, "# Nothing yet", "1: Expected lines"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_refused_with_its_line(folder, old, new, message):
    with pytest.raises(ss.StreamshardError, match=rf"recipe\.yaml line {message}"):
        state_of(load(folder, RECIPE.replace(old, new)))


def test_a_file_that_is_too_large_or_not_text_is_refused(folder):
    aliases = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    for text, message in [(aliases, "100,000 values"), ("#" * 2**20 + "\n", "1 MiB"), (b"\n# caf\xe9!", "2: .*UTF-8")]:
        with pytest.raises(ss.SettingsError, match=message):
            load(folder, text)
    with pytest.raises(ss.NotFoundError, match=r"absent\.yaml"):
        ss.Recipe.load(folder / "absent.yaml")


LONG = "x" * 30_000


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (f"where: [lang, in, [&a {LONG}{', *a' * 2000}]]", "characters in all"),
        (f"where: 'lang in [&a {LONG}{', *a' * 2000}]'", "characters in all"),
        (f"where: [&a 'lang != {LONG}'{', *a' * 90}]", "characters in all"),
        (f"select: [&a {LONG}{', *a' * 2000}]", "characters in all"),
        (f"select: [&a {{? {LONG} : 1}}{', *a' * 2000}]", "characters in all"),
        (f"where: [&a score > 1{', *a' * 2000}]", "100 conditions"),
    ],
    ids=["values", "values in a text", "conditions", "names", "keys", "many conditions"],
)
def test_aliases_cannot_multiply_the_work(folder, entry, message):
    tracemalloc.start()
    try:
        with pytest.raises(ss.SettingsError, match=f"line 4: .*{message}"):
            load(folder, f"sources:\n  a:\n    url: data\n    {entry}\nphases: [{{steps: 1}}]")
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_too_many_sources_are_refused_before_any_is_opened(folder):
    with pytest.raises(ss.SettingsError, match="at most 1,000 sources"):
        load(folder, "phases: [{steps: 1}]\nsources:\n" + "".join(f"  s{n}: absent\n" for n in range(1001)))


def with_entry(folder, entry):
    return load(folder, f"sources:\n  a:\n    url: data\n    {entry}\nphases: [{{steps: 20}}]")


def test_the_sides_of_a_split_are_those_of_python(folder):
    data = ss.open(folder / "data")
    for text, arguments in [("0.25", (0.25,)), ("0.5, seed: 3, by: score", (0.5, 3, "score"))]:
        for side, view in zip(["rest", "held_out"], data.split(*arguments), strict=True):
            recipe = with_entry(folder, f"split: {{side: {side}, fraction: {text}}}")
            assert state_of(recipe) == state_of(ss.Recipe({"a": view}, [ss.Phase(steps=20)]))


def loader_of(folder, entry):
    return ss.Loader(ss.Dataset(with_entry(folder, entry), batch_size=1, with_ids=True))


def next_ids(loader, steps):
    return [batch["_id"].item() for batch in itertools.islice(loader, steps)]


def test_a_split_source_can_gain_a_condition_in_mid_run(folder):
    split = "split: {side: rest, fraction: 0.5}"
    before, after = loader_of(folder, split), loader_of(folder, f"where: score > 3\n    {split}")
    seen = next_ids(before, 3)
    after.load_state_dict(before.state_dict())
    rest, _ = ss.open(folder / "data").where("score", ">", 3).split(0.5)
    wanted = {one["tokens"][0] - 1 for one in rest} - set(seen)
    assert sorted(next_ids(after, len(wanted))) == sorted(wanted)


def test_the_refusal_of_a_changed_exclusion_says_what_to_write(folder):
    before = loader_of(folder, "exclude: [1, 2]")
    seen = next_ids(before, 3)
    with pytest.raises(ss.CursorMismatchError, match=r"In YAML.*exclude: \[first.txt, second.txt\]"):
        loader_of(folder, f"exclude: {list(range(2, 70))}").load_state_dict(before.state_dict())
    after = loader_of(folder, f"exclude: [[1, 2], {list(range(1, 70))}]")
    after.load_state_dict(before.state_dict())
    wanted = {0, *range(70, 84)} - set(seen)
    assert sorted(next_ids(after, len(wanted))) == sorted(wanted)


@pytest.mark.parametrize("given", ["[4, 5, 0, 83, 4]", "ids.txt", "[[4, 83], ids.txt]", "[ids.txt, ids.txt, []]"])
def test_exclude_takes_stored_ids_whatever_the_filters(folder, given):
    (folder / "ids.txt").write_bytes(b"\xef\xbb\xbf# The spike at step 7\r\n4\r\n\r\n 5 # twice\r\n5\r\n0\r\n83")
    source = with_entry(folder, f"exclude: {given}\n    where: score > 3").sources["a"]
    kept = [n for n in range(84) if n % 7 > 3 and n not in (4, 5, 83)]
    assert [one["tokens"][0] - 1 for one in source] == kept


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("split: 0.1", "4: Expected.*fraction, side, seed, by"),
        ("split: {fraction: 0.1}", "4: The key 'side' is missing"),
        ("split:\n      fraction: 0.1\n      side: train", "6: side .*held_out"),
        ("split: {fraction: 10, side: rest}", "4: split takes a fraction"),
        ("split: {fraction: 0.5, side: rest, by: tokens}", "4: split takes by="),
        ("split: {fraction: 0.5, side: rest, by: [a]}", "4: split takes by="),
        ("exclude:\n      - 3\n      - -1", "6: exclude takes.*-1 is no id"),
        ("exclude: [1.5]", "4: .*1.5 is no id"),
        ("exclude: [true]", "4: .*True is no id"),
        ("exclude:", "4: .*None is no id"),
        ("exclude: {a: 1}", "4: .* is no id"),
        ("exclude: [84]", "4: exclude has the id 84, but the dataset has 84 samples"),
        (f"exclude: {list(range(84))}", "4: exclude leaves no sample"),
        ("exclude: absent.txt", r"4: .*absent\.txt"),
        ("exclude: bad.txt", r"4: .*bad\.txt line 2: '3, 4' is no id"),
        ("exclude: huge.txt", "4: .*larger than 16 MiB"),
        (f"exclude: [{'[1], ' * 101}]", "4: A source may have 100"),
    ],
    ids=lambda text: text[:32],
)
def test_a_wrong_split_or_exclude_is_refused_with_its_line(folder, entry, message):
    (folder / "bad.txt").write_text("1\n3, 4\n")
    with (folder / "huge.txt").open("wb") as file:
        file.truncate(17 << 20)
    with pytest.raises(ss.StreamshardError, match=rf"recipe\.yaml line {message}"):
        with_entry(folder, entry)
