"""`python -m tests.golden.record 1 DATA`, or 2 or 3, pins that release's new cases, and never changes a pin.

Run it with the `streamshard` package of the release, as a pin from later code shows nothing about the release. DATA is
the folder of public files that STREAMSHARD_TEST_DATA names in the tests.
"""

import functools
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import streamshard as ss
from tests.datasets import write_tokens
from tests.golden import (
    appends,
    cases,
    changes,
    conversions,
    datasets,
    narrowings,
    orders,
    recipes,
    rules,
    stored,
    weights,
)
from tests.golden.pins import FIRST, SECOND, THIRD, command, pinned


def add_to(release, name, wanted, measure):
    path, pins = release / f"{name}.json", pinned(name, [release])
    pins |= {case: measure(case) for case in wanted if case not in pins}
    path.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in pins.items()) + "\n}\n")


def store_datasets():
    if not (url := FIRST / "books").exists():
        write_tokens(url, 40 + np.arange(60) ** 3 * 7919 % 359, first_id=1000, block_size=3000)
    if not (url := FIRST / "phrases").exists():
        lengths = 1 + (np.arange(9000) * 7919 % 101) ** 3 // 90_000
        write_tokens(url, lengths, first_id=2000, block_size=2500, shard_size=60_000)
        command("plan", url, "--max-tokens", 600, "--save")
        command("plan", url, "--max-tokens", 600, "--batch-size", 120, "--save")


def pin_conversion(write, case, outcome=conversions.outcome):
    with tempfile.TemporaryDirectory() as folder:
        write(case, url := Path(folder) / "dataset")
        return outcome(url)


def pin_run(run):
    cursor = orders.cursor_of_three_legs(run)
    return {
        "batches": orders.batches(orders.datasets(run, 2)),
        "planned": orders.planned(run),
        "cursor": cursor,
        "rest": orders.rest_of_epoch(run, cursor),
    }


def pin_long_run(run):
    cursor = orders.cursor_of_three_legs(run)
    return {"planned": orders.planned(run), "cursor": cursor, "rest": orders.planned_after(run, cursor)}


def pin_cursor_of_a_conversion(_):
    with tempfile.TemporaryDirectory() as folder:
        dataset = orders.converted_anew(folder)
        cursor = dataset.state_dict(3)["cursor"]
        return {"cursor": cursor, "rest": orders.batches([dataset], cursor)}


def record_first(data):
    add, data = functools.partial(add_to, FIRST), Path(data).resolve()
    store_datasets()
    add("orders", orders.RUNS, pin_run)
    add("orders", orders.LONG_RUNS, pin_long_run)
    add("orders", ["converted anew"], pin_cursor_of_a_conversion)
    add("draws", orders.DRAWS, orders.drawn)

    pin_command = functools.partial(pin_conversion, conversions.run_command)
    os.chdir(conversions.RAW)
    add("conversions", conversions.COMMANDS, pin_command)
    add("conversions", conversions.PROGRAMS, functools.partial(pin_conversion, conversions.run_program))
    add("conversions", conversions.LARGE, functools.partial(pin_conversion, conversions.convert_large))
    os.chdir(data)
    files = [str(path) for pattern in conversions.PUBLIC_FILES for path in sorted(Path().glob(pattern))]
    lines = {conversions.public_pin_name(line): line for line in files + conversions.PUBLIC_COMMANDS}
    add("public-files", lines, lambda name: pin_command(lines[name]))


def pin_cursor_before_an_add(_):
    with tempfile.TemporaryDirectory() as folder:
        datasets.write_talks(folder)
        dataset = datasets.reading(ss.open(folder))
        cursor = dataset.state_dict(3)["cursor"]
        return {"cursor": cursor, "rest": orders.batches([dataset], cursor), **conversions.outcome(folder)}


def record_second():
    add = functools.partial(add_to, SECOND)
    for name, write in datasets.WRITERS.items():
        if not (SECOND / name).exists():
            write(SECOND / name)
    if not list((SECOND / "talks").glob("plan-*")):
        for run in datasets.PLANNED_RUNS:
            orders.datasets(run, 1)[0].save_plan()
    add("datasets", datasets.WRITERS, lambda name: conversions.full_outcome(SECOND / name))
    add("datasets", ["before the add"], pin_cursor_before_an_add)
    add("orders", orders.RUNS_2, pin_run)
    add("orders", orders.LONG_RUNS_2, pin_long_run)
    add("orders", orders.ODD_RANKS, orders.odd_ranks)
    add("orders", orders.MODEL_INPUTS, orders.model_inputs)
    add("plans", cases.PLANS_2, functools.partial(cases.planned, order=2))
    add("draws", orders.DRAWS_2, orders.drawn)
    if not (SECOND / "chats").exists():
        rules.write_chats(SECOND / "chats")
    add("rules", rules.RUNS, rules.pin)
    add("recipes", recipes.RUNS, recipes.whole_run)
    add("recipes", recipes.EDITS, recipes.edited_run)

    pin_in_full = functools.partial(pin_conversion, outcome=conversions.full_outcome)
    os.chdir(conversions.RAW_2)
    add("conversions", conversions.COMMANDS_2, functools.partial(pin_in_full, conversions.run_command))
    add("conversions", conversions.PROGRAMS_2, functools.partial(pin_in_full, conversions.run_program))


def record_third():
    for url, write in stored.WRITERS.items():
        if not url.exists():
            write(url)
    add_to(THIRD, "stored", stored.URLS, stored.pin)
    add_to(THIRD, "rules", rules.NEW_RUNS, rules.pin)
    add_to(THIRD, "weights", weights.RUNS, weights.pin)
    add_to(THIRD, "narrowings", narrowings.RUNS, narrowings.pin)
    if not appends.GROWN.exists():
        appends.write()
    add_to(THIRD, "appends", appends.ALL_RUNS, appends.pin)
    add_to(THIRD, "changes", changes.RUNS, changes.pin)


if __name__ == "__main__":
    {"1": record_first, "2": record_second, "3": record_third}[sys.argv[1]](*sys.argv[2:])
