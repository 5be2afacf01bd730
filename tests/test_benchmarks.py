"""The benchmark's arithmetic and its checks. Nothing here is timed."""

import pytest
import torch

from benchmarks import report
from benchmarks.epoch import check_content, check_ids, check_rows
from benchmarks.loaders import CONTESTANTS
from benchmarks.report import without_folders
from benchmarks.rounds import medians
from benchmarks.speed import LIMIT, RATIOS, ratio_cell
from benchmarks.workloads import JPEGS, PACKED_TOKENS


def test_ratios_are_to_the_fastest_peer_and_to_the_fastest_of_the_first_five():
    rates = {"streamshard": 12, "streamshard-bucketed": 20, "megatron": 6, "litdata-tuned": 4, "grain": 1}
    assert ratio_cell(12, rates) == "2.00 / 3.00"
    assert ratio_cell(12, {"streamshard": 12, "megatron": 6}) == "2.00 / -"


def test_runs_take_turns_to_go_first_and_give_their_median():
    calls, rates = [], iter([1, 10, 30, 100, 2, 20])

    def measure(name):
        calls.append(name)
        return {"rate": next(rates)}

    assert medians("ab", 3, measure) == {"a": {"rate": 2}, "b": {"rate": 20}}
    assert "".join(calls) == "abbaab"


def test_an_epoch_counts_only_if_it_is_whole_and_shuffled():
    ids = list(reversed(range(JPEGS.samples)))
    check_ids(ids, JPEGS)
    for wrong in (ids[1:], [ids[1], *ids[1:]], sorted(ids)):
        with pytest.raises(SystemExit):
            check_ids(wrong, JPEGS)


def test_an_epoch_that_was_cut_may_lack_samples_but_not_repeat_or_invent_them():
    check_ids([5, 3], JPEGS, was_cut=True)
    for wrong in ([5, 3, 5], [JPEGS.samples, 3]):
        with pytest.raises(SystemExit):
            check_ids(wrong, JPEGS, was_cut=True)


def test_packed_rows_count_only_if_all_came_and_hold_the_generated_tokens():
    check_rows(PACKED_TOKENS.rows - 1, PACKED_TOKENS)
    for wrong in (PACKED_TOKENS.rows // 2, PACKED_TOKENS.rows * 2):
        with pytest.raises(SystemExit):
            check_rows(wrong, PACKED_TOKENS)
    rows = torch.tensor(PACKED_TOKENS.flat_values()[:4096].tolist())[None]
    check_content({"tokens": rows}, PACKED_TOKENS)
    for wrong in (rows + 1, rows.int(), rows[:, :2048]):
        with pytest.raises(SystemExit):
            check_content({"tokens": wrong}, PACKED_TOKENS)


def test_a_slow_peer_reads_fewer_of_the_same_samples():
    ours, theirs = CONTESTANTS["streamshard"].sized("vectors"), CONTESTANTS["mosaic"].sized("vectors")
    assert theirs.samples < ours.samples
    assert theirs.value(7) == ours.value(7)


def test_a_published_command_names_no_folder():
    given = ["--sections", "s3", "steps", "--data", "here", "--corpora=there", "--rounds", "1"]
    assert without_folders(given) == ["--sections", "s3", "steps", "--rounds", "1"]


def test_updating_the_page_renews_its_tables_and_adds_no_other(tmp_path, monkeypatch):
    page = tmp_path / "benchmarks.md"
    page.write_text("Before.\n<!-- begin tokens -->\nold\n<!-- end tokens -->\nAfter.\n")
    monkeypatch.setattr(report, "PAGE", page)
    report.write_into_page("tokens", "new")
    report.write_into_page("views", "only printed")
    assert page.read_text() == "Before.\n<!-- begin tokens -->\n\nnew\n\n<!-- end tokens -->\nAfter.\n"


def test_the_page_leaves_out_the_columns_and_rows_that_are_only_printed(tmp_path, monkeypatch):
    page = tmp_path / "benchmarks.md"
    page.write_text("<!-- begin blobs -->\n<!-- end blobs -->\n")
    monkeypatch.setattr(report, "PAGE", page)
    table = report.markdown_table(["loader", "steady", RATIOS], [["Grain", "3.0", "1.00"], [LIMIT, "9.0", "3.00"]])
    report.write_into_page("blobs", f"A caption.\n\n{table}")
    assert report.rows_in_page("blobs") == [["Grain", "3.0"]]
    assert "A caption." in page.read_text()
