"""A conversion that a release got right keeps its fingerprint. On a failure, mend the code and never the pins.

A fingerprint hashes the blocks before compression, so it follows pyarrow's IPC bytes and not the compressor. The oldest
and the newest pyarrow write the same bytes for all of these files but one, which has a pin for each.
"""

import pytest

from tests.full import slow
from tests.golden import conversions
from tests.golden.pins import pinned

PINS, PUBLIC = pinned("conversions"), pinned("public-files")
LINES = [line for line in PUBLIC if not line.endswith("with pyarrow 18")]


def first_of_each_file(lines):
    """By default only the first command for each file runs."""
    first = {line.split()[0]: line for line in reversed(lines)}.values()
    return [pytest.param(line, marks=[slow] * (line not in first)) for line in lines]


@pytest.fixture
def url(tmp_path):
    return tmp_path / "dataset"


@pytest.mark.parametrize("line", first_of_each_file(conversions.COMMANDS))
def test_a_raw_file_keeps_its_fingerprint(line, url, monkeypatch):
    monkeypatch.chdir(conversions.RAW)
    conversions.run_command(line, url)
    assert conversions.outcome(url) == PINS[line]


@pytest.mark.parametrize("line", first_of_each_file(conversions.COMMANDS_2))
def test_a_raw_file_of_the_second_release_keeps_its_fingerprint_and_samples(line, url, monkeypatch):
    monkeypatch.chdir(conversions.RAW_2)
    conversions.run_command(line, url)
    assert conversions.full_outcome(url) == PINS[line]


@pytest.mark.parametrize("name", conversions.PROGRAMS_2)
def test_a_program_writes_the_same_field_groups(name, url):
    conversions.run_program(name, url)
    assert conversions.full_outcome(url) == PINS[name]


@pytest.mark.parametrize("line", [pytest.param(line, marks=[slow] * line.startswith("corpora")) for line in LINES])
def test_a_public_file_keeps_its_fingerprint(line, url, shared_data, monkeypatch):
    monkeypatch.chdir(shared_data)
    conversions.run_command(line, url)
    assert conversions.outcome(url) == PUBLIC[conversions.public_pin_name(line)]


@pytest.mark.parametrize("name", conversions.PROGRAMS)
def test_a_program_writes_the_same_dataset(name, url):
    conversions.run_program(name, url)
    assert conversions.outcome(url) == PINS[name]


@slow
@pytest.mark.parametrize("name", conversions.DRAWING)
def test_a_conversion_draws_the_same_random_numbers_in_workers(name, url):
    conversions.DRAWING[name](url, workers=2)
    assert conversions.outcome(url) == PINS[name]


@slow
@pytest.mark.parametrize("name", conversions.LARGE)
def test_a_large_file_is_cut_at_the_same_places(name, url):
    conversions.convert_large(name, url)
    assert conversions.outcome(url) == PINS[name]
