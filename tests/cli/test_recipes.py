"""`plan`, `cursor` and `find` tell what a run delivers."""

import subprocess
import sys
from collections import Counter, defaultdict

import pytest

import streamshard as ss
from tests.cli.running import failure, output, report, run
from tests.datasets import long_tailed, write_tokens
from tests.full import slow

RECIPE = """\
sources: {web: web, _$code$: code}
phases:
  - {steps: 12, weights: {web: 3, _$code$: 1}}
  - {steps: 10, weights: {web: 1, _$code$: 3}, ramp: 4%s}
"""
KINDS = {
    "packed": {"batch_size": 2, "pack": 64},
    "fixed": {"batch_size": 3},
    "bucketed": {"batch_size": 3, "bucket": True},
    "budget": {"max_tokens": 200},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    for name, size in (("web", 200), ("code", 40)):
        write_tokens(folder / name, long_tailed(size, size, 100), block_size=2000)
    for name, more in (("recipe", ""), ("longer", ", pack: 128")):
        (folder / f"{name}.yaml").write_text(RECIPE % more)
    return folder


def flags(options):
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]


def train(path, options, world_size, state=None, steps=None):
    """A loader after so many steps, and the steps and ranks at which each sample came."""
    source, places = ss.Recipe.load(path) if path.suffix else ss.open(path), defaultdict(set)
    for rank in range(world_size):
        loader = ss.Loader(ss.Dataset(source, rank=rank, world_size=world_size, seed=5, with_ids=True, **options))
        if state:
            loader.load_state_dict(state)
        for step, batch in zip(range(loader.step, steps or len(loader)), loader, strict=False):
            ids = batch["_id"].ravel()
            for part, sample in zip(batch.get("_source", 0 * ids).ravel().tolist(), ids.tolist(), strict=True):
                places[part, sample].add((step, rank))
    return loader, places


@pytest.mark.parametrize(("kind", "unit"), [("packed", "tokens"), ("fixed", "samples")])
def test_plan_shows_what_each_phase_and_step_delivers(folder, kind, unit):
    path, options = folder / "recipe.yaml", [*flags(KINDS[kind]), "--ranks=2", "--seed=5"]
    plan, before = report("plan", path, *options), {"web": 0, "_$code$": 0}
    assert (plan["steps"], [phase["first_step"] for phase in plan["phases"]]) == (22, [0, 12])
    for phase, end in zip(plan["phases"], (12, 22), strict=True):
        loader, places = train(path, KINDS[kind], 2, steps=end)
        for name, consumed in loader.consumed().items():
            assert phase["sources"][name][unit] == consumed[unit] - before[name]
            assert phase["sources"][name]["passes_so_far"] == pytest.approx(consumed["passes"])
            before[name] = consumed[unit]
    assert "Phase 1: steps 12 to 21" in output("plan", path, *options)
    batch = report("plan", path, *options, "--step=15")["ranks"][1]
    found = {(list(before).index(name), n) for name, n in zip(batch["sources"], batch["ids"], strict=True)}
    assert found == {key for key, own in places.items() if (15, 1) in own and key[1] >= 0}


@slow
def test_plan_says_what_it_assumes_and_draws_the_mix(folder, tmp_path):
    assert "assumed: batch_size, pack" in output("plan", folder / "longer.yaml", "--plot", tmp_path / "mix.svg")
    assert "_$code$" in (tmp_path / "mix.svg").read_text()
    assert "assumes nothing" in run("plan", folder / "recipe.yaml", "--step=1").stderr


@pytest.mark.parametrize("kind", ["packed", "bucketed", *(pytest.param(k, marks=slow) for k in ("fixed", "budget"))])
def test_find_and_cursor_tell_the_past_and_future_of_an_edited_run(folder, kind):
    path = folder / "recipe.yaml"
    loader, early = train(path, KINDS[kind], 2, steps=5)
    edit = loader.state_dict()
    ended, later = train(path, KINDS[kind], 3, edit)
    loader, _ = train(path, KINDS[kind], 3, edit, steps=7)
    cursor = loader.state_dict()["cursor"]
    for sample in range(0, 200, 17):
        found = report("find", path, "--source=web", "--id", sample, "--cursor", cursor)
        assert [(one["step"], one["rank"]) for one in found["steps"]] == sorted(later[0, sample])
        assert found["seen"] == any(step < 7 for step, _ in early[0, sample] | later[0, sample])
    seen = next(sample for (part, sample), own in early.items() if own and part == 0)
    assert "has seen it before its last edit" in output("find", path, "--source=web", "--id", seen, "--cursor", cursor)

    alone, full = report("cursor", cursor), report("cursor", cursor, path)
    assert (alone["step"], alone["last_edit"], full["steps"], full["unchanged"]) == (7, 5, len(loader), True)
    assert alone["arguments"] == {"world_size": 3, "seed": 5, **KINDS[kind]}
    for name, consumed in loader.consumed().items():
        assert consumed.items() <= full["sources"][name].items()
        # Without the data, the round under way is known only to within a step.
        a_step = max(Counter(step for own in later.values() for step, _ in own).values())
        unit = "tokens" if kind == "packed" else "samples"
        assert alone["sources"][name][unit] == pytest.approx(consumed[unit], abs=0 if alone["exact"] else a_step)
    assert "last edit  at step 5" in output("cursor", cursor, path)
    assert report("cursor", ended.state_dict()["cursor"], path)["unchanged"]


def test_find_asks_for_the_batching_that_a_phase_hides(folder):
    path = folder / "longer.yaml"
    cursor = train(path, KINDS["packed"], 1, steps=15)[0].state_dict()["cursor"]
    places = train(path, KINDS["packed"], 1)[1]
    sample = next(sample for part, sample in places if part == 0)
    command = ["find", path, "--source=web", "--id", sample, "--cursor", cursor]
    assert "Give the run's --pack" in failure(*command)
    assert [(one["step"], one["rank"]) for one in report(*command, "--pack=64")["steps"]] == sorted(places[0, sample])
    assert report("cursor", cursor, path)["phase"] == 1


def test_find_in_an_epoch(folder):
    path = folder / "web"
    places = train(path, KINDS["bucketed"], 2)[1]
    cursor = train(path, KINDS["bucketed"], 2, steps=16)[0].state_dict()["cursor"]
    for sample in range(0, 200, 40):
        ((step, rank),) = places[0, sample]
        found = report("find", path, "--id", sample, "--cursor", cursor)
        assert (found["steps"], found["seen"]) == ([{"step": step, "rank": rank}], step < 16)
    options = [*flags(KINDS["bucketed"]), "--ranks=2", "--seed=5"]
    assert f"step {step}, rank {rank}\n" in output("find", path, "--id", sample, *options)
    assert "There is no sample 200" in failure("find", path, "--id=200", *options)
    assert "web, _$code$" in failure("find", folder / "recipe.yaml", "--id=0", *options)
    assert "not in a recipe" in failure("cursor", cursor, folder / "recipe.yaml")


@slow
def test_the_commands_do_not_load_torch(folder):
    path = str(folder / "recipe.yaml")
    cursor = ss.Dataset(ss.Recipe.load(path), batch_size=2).state_dict(step=3)["cursor"]
    commands = [["plan", path], ["cursor", cursor, path], ["find", path, "--id=1", "--source=web", "--cursor", cursor]]
    script = f"""
import sys
from streamshard.__main__ import main
for command in {commands!r}:
    main(command, standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)
