import json
import subprocess
import sys

import numpy as np
import pytest

import streamshard as ss
from tests.cli.running import run
from tests.datasets import bytes_read_by, ids_of, long_tailed, write_samples, write_tokens
from tests.full import slow
from tests.internals.reading import shrink

LENGTHS = long_tailed(3000)


def plan(url, flags):
    result = run("plan", url, "--json", *flags.split())
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("plan"), LENGTHS)


def real_figures(url, lengths, arguments, epoch):
    """From the batches that Datasets deliver."""
    arguments = {"world_size": 1} | arguments
    world, width = arguments["world_size"], arguments.get("pack")
    ranks = []
    for rank in range(world):
        dataset = ss.Dataset(url, rank=rank, with_ids=True, **arguments)
        dataset.set_epoch(epoch)
        ranks.append(list(dataset))
    batches = [batch for own in ranks for batch in own]
    real = [batch for batch in batches if batch["_id"].max() >= 0]
    tokens = sum(int(batch["tokens"].count_nonzero()) for batch in real)
    loads = np.zeros((world, len(ranks[0])))
    for row, own in zip(loads, ranks, strict=True):
        row[: len(own)] = [batch["tokens"].numel() for batch in own]
    by_step = loads.reshape(world, -1, arguments.get("virtual_ranks", world) // world).sum(2)
    figures = {
        "steps": len(ranks[0]),
        "filler": len(batches) - len(real),
        "tokens_per_batch": tokens / len(batches),
        "largest_batch": loads.max(),
        "padding": 1 - tokens / loads.sum(),
        "rank_balance": by_step.mean(0).sum() / by_step.max(0).sum(),
    }
    ids = np.concatenate([batch["_id"].numpy().ravel() for batch in batches])
    pieces = np.bincount(ids[ids >= 0], minlength=len(lengths))
    if "max_tokens" in arguments:
        figures["fill"] = tokens / len(batches) / arguments["max_tokens"]
    if width:
        figures["fill"] = tokens / loads.sum()
    if not width:
        figures["dropped"] = (pieces == 0).sum()
    if arguments.get("tail") != "drop":
        figures["samples_per_batch"] = len(lengths) / len(batches)
        figures["cut"] = (pieces[lengths <= width] > 1).mean() if width else None
    return figures


@pytest.mark.filterwarnings("ignore:Batches will fill")
@pytest.mark.parametrize(
    ("samples", "flags"),
    [
        (3000, "--ranks 3 --seed 5 --epoch 2 --pack 128"),
        (3000, "--ranks 2 --virtual-ranks 4 --buffer-size 100KiB --pack 256 --pack-whole --max-tokens 2000"),
        (3000, "--world-size 2 --batch-size 24,9 --tail drop --no-shuffle --pack 512"),
        (3000, "--ranks 3 --tail uneven --batch-size 37 --pack 64 --max-tokens 1000 --epoch 1"),
        (3, "--ranks 4 --epoch 1"),
        (3, "--ranks 4 --tail uneven"),
    ],
)
def test_the_figures_are_those_of_a_real_epoch(url, tmp_path, samples, flags):
    url = url if samples == len(LENGTHS) else write_tokens(tmp_path, LENGTHS[:samples])
    report = plan(url, flags)
    assert list(report["plans"]) == ["fixed", "bucketed", "budget", "packed"]
    for name, told in report["plans"].items():
        real = real_figures(url, LENGTHS[:samples], told["arguments"], report["epoch"])
        assert {key: told[key] for key in real} == pytest.approx(real), name
        assert not told["sampled"]


def test_each_column_takes_the_flags_that_apply_and_marks_what_it_assumed(url):
    plans = plan(url, "--max-tokens 4096 --ranks 2 --seed 3")["plans"]
    assert plans["budget"]["arguments"] == {"max_tokens": 4096, "world_size": 2, "seed": 3}
    assert [one["assumed"] for one in plans.values()] == [["batch_size"], ["batch_size"], [], ["batch_size", "pack"]]
    assert plan(url, "--batch-size 1")["plans"]["budget"]["arguments"]["max_tokens"] >= LENGTHS.max()


def test_shuffle_quality_tells_a_full_shuffle_from_none(url):
    assert plan(url, "")["plans"]["fixed"]["shuffle_quality"] == pytest.approx(1, abs=0.03)
    assert plan(url, "--no-shuffle")["plans"]["fixed"]["shuffle_quality"] < 0.1


def test_a_huge_dataset_has_exact_steps_and_a_stated_sample(tmp_path, monkeypatch):
    url, flags = write_tokens(tmp_path, long_tailed(30_000)), "--ranks 6 --buffer-size 600KiB --batch-size 8"
    exact = plan(url, flags)["plans"]
    shrink(monkeypatch, "samples that plan measures", 4000)
    for name, told in plan(url, flags)["plans"].items():
        assert told["sampled"] and told["measured_ranks"] < 6
        assert told["steps"] == exact[name]["steps"]
        assert told["padding"] == pytest.approx(exact[name]["padding"], abs=0.02)
    assert "steps are exact; the rest is from" in run("plan", url, *flags.split()).stdout


def test_a_column_that_cannot_work_says_why_within_80_columns(tmp_path):
    url = write_samples(tmp_path, [{"\x1b[2Jtext": "x" * length} for length in range(1, 200)])
    text = run("plan", url, "--max-tokens", 100).stdout
    assert "Budget cannot work: The longest sample has length 199" in text
    assert "Packed cannot work: pack needs an array of tokens" in text
    assert "\\x1b[2Jtext" in text and max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ranks 3 --virtual-ranks 4", "must be a multiple"),
        ("--batch-size 0", "batch_size must be"),
        ("--pack 0", "pack must be"),
        ("--batch-size 3,4", "lists 2 sizes"),
        ("--step 3", "give the run's --batch-size"),
        ("--step 250 --batch-size 30", "--epoch 2 --step 50"),
        ("--step 0 --batch-size 30 --rank 1", "no rank 1"),
        ("--save", "needs --max-tokens"),
        ("--save --max-tokens 10", "Nothing was saved"),
        ("--plot picture.doc", "End it in .png"),
    ],
)
def test_what_cannot_be_planned_gets_a_clear_message(url, flags, message):
    result = run("plan", url, *flags.split())
    assert result.exit_code and message in result.stderr


@slow
def test_a_plot_is_drawn_without_torch(url, tmp_path):
    code = "import sys; from streamshard.__main__ import main; main(standalone_mode=False)"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "plan", url, "--plot", tmp_path / "plan.svg"], check=True)
    picture = (tmp_path / "plan.svg").read_text()
    assert all(title in picture for title in ("Lengths of 3,000", "Batch shapes", "Load by rank", "packed: "))


def test_the_ids_of_a_step_are_those_delivered_and_cat_takes_them(url):
    flags = ["--max-tokens", 1024, "--ranks", 2, "--seed", 4, "--step", 7]
    delivered = list(ss.Dataset(url, max_tokens=1024, rank=1, world_size=2, seed=4))[7]["id"].tolist()
    ids = run("plan", url, *flags, "--rank", 1).stdout.strip()
    assert [json.loads(line)["id"] for line in run("cat", url, "--ids", ids).stdout.splitlines()] == delivered
    text = run("plan", url, *flags).stdout
    assert f"rank 1: {ids}\n" in text and "max_tokens=1024" in text and "seed=4" in text


def test_a_cursor_gives_the_steps_of_each_of_its_legs(url):
    before = ss.Dataset(url, batch_size=8, rank=2, world_size=3, seed=9)
    before.set_epoch(1)
    after = ss.Dataset(url, batch_size=5, rank=1, world_size=2, seed=9)
    after.load_state_dict(before.state_dict(step=10))
    cursor, later = after.state_dict(step=12)["cursor"], list(after)
    for step, rank, batch, ranks in ((4, 2, list(before)[4], 3), (15, 1, later[5], 2)):
        told = plan(url, f"--cursor {cursor} --step {step}")
        assert (told["epoch"], told["arguments"]["world_size"], len(told["ranks"])) == (1, ranks, ranks)
        assert told["ranks"][rank]["ids"] == batch["id"].tolist()
    assert "seed was 9 and is now 1" in run("plan", url, "--cursor", cursor, "--step", 0, "--seed", 1).stderr


@pytest.fixture
def sharded(tmp_path):
    write_tokens(tmp_path, long_tailed(20_000, longest=60))
    write_tokens(tmp_path, long_tailed(20_000, 1, longest=60), first_id=20_000, mode="append")
    return tmp_path


def start(folder):
    """The bytes that a Dataset reads up front, and its order."""
    made, settings = [], {"max_tokens": 4096, "buffer_size": "1MiB", "rank": 1, "world_size": 8}
    read = bytes_read_by(lambda: made.append(ss.Dataset(f"counted://{folder}", **settings)) or len(made[0]))
    return read, ids_of(made[0], "id")


def save(folder):
    before = set(folder.glob("plan-*"))
    assert run("plan", folder, "--max-tokens", 4096, "--save").exit_code == 0
    return set(folder.glob("plan-*")) - before


@pytest.mark.filterwarnings("ignore:Batches will fill")
def test_saved_costs_spare_the_lengths_and_keep_the_order(sharded):
    read, order = start(sharded)
    (file,) = save(sharded)
    spared = (sharded / "manifest.pb").stat().st_size + file.stat().st_size
    assert read > 40_000 > spared and start(sharded) == (spared, order)
    whole = file.read_bytes()
    for damaged in (whole[:-9], whole[:20] + bytes([whole[20] ^ 1]) + whole[21:], b""):
        file.write_bytes(damaged)
        with pytest.warns(UserWarning, match="is damaged, and is not used"):
            assert start(sharded)[1] == order
    assert run("verify", sharded).exit_code == 0
    save(sharded)
    assert file.read_bytes() == whole


@pytest.mark.filterwarnings("ignore:Batches will fill")
def test_outdated_costs_are_ignored_and_cleaned_away(sharded):
    (old,) = save(sharded)
    write_tokens(sharded, [700] * 50, first_id=40_000, mode="append")
    with_old = start(sharded)
    (new,) = save(sharded)
    assert start(sharded)[1] == with_old[1] and with_old[0] > 40_000
    assert old.name in run("clean", sharded, "--dry-run").stdout and old.exists()
    run("clean", sharded)
    assert list(sharded.glob("plan-*")) == [new]
