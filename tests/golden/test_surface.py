"""A program or command line that was written against a release is still accepted. More may be, but never less."""

import pytest
import torch

import streamshard as ss
from tests.full import slow
from tests.golden import conversions, surface
from tests.golden.pins import FIRST, SECOND, pinned

SIGNATURES, COMMANDS, NAMES = (
    {release.name: pinned(name, [release]) for release in (FIRST, SECOND)}
    for name in ("signatures", "commands", "names")
)
FRAMEWORKS = {"streamshard.integrations.accelerate": "accelerate", "streamshard.integrations.lightning": "lightning"}
# CHANGELOG.md says what users gain from each of these.
NEW_DEFAULTS = {"special_tokens": "None", "literal_specials": "None", "pack_whole": "None", "keep_apart": "True"}
FORMAT_KEYWORDS = {
    "type": (),
    "encoding": None,
    "text_by": "line",
    "no_header": False,
    "delimiter": None,
    "decimal": None,
    "skip_lines": None,
    "proto": None,
    "message": None,
    "records": None,
    "quote": None,
    "dtype": None,
    "split_on": None,
}


def missing(value, names):
    return [name for name in names.split() if not hasattr(value, name)]


def positional(parameters):
    return [(name, kind) for name, (kind, _) in parameters.items() if "POSITIONAL" in kind]


@pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param(release, name, marks=[slow] * (name.split(":")[0] in FRAMEWORKS))
        for release, names in SIGNATURES.items()
        for name in names
    ],
)
def test_a_function_keeps_its_arguments_in_order_with_their_defaults(release, name):
    module, path = name.split(":")
    if module in FRAMEWORKS:
        pytest.importorskip(FRAMEWORKS[module])
    then, now = SIGNATURES[release][name], surface.parameters(surface.find(module, path))
    assert positional(now)[: len(positional(then))] == positional(then)
    for argument, (kind, default) in then.items():
        if not kind.startswith("VAR"):
            assert argument in now
            assert default is None or NEW_DEFAULTS.get(argument, default) == now[argument][1], argument
    required = {argument for argument, (kind, default) in now.items() if default is None and not kind.startswith("VAR")}
    assert required <= then.keys()


@pytest.mark.parametrize("name", ["rows.csv", "lines.txt"])
def test_convert_takes_the_keywords_of_the_formats(name, tmp_path):
    ss.convert(conversions.RAW / name, tmp_path, workers=0, **FORMAT_KEYWORDS)
    assert conversions.outcome(tmp_path) == pinned("conversions")[name]


def test_a_loader_takes_the_options_of_a_dataloader():
    dataset = ss.Dataset(FIRST / "books", batch_size=4)
    options = {"num_workers": 1, "prefetch_factor": 3, "persistent_workers": True, "timeout": 9, "pin_memory": False}
    options |= {"worker_init_fn": print, "generator": torch.Generator()}
    loader = ss.Loader(dataset, collate_fn=dict, multiprocessing_context="spawn", **options)
    assert {name: getattr(loader, name) for name in options} == options
    assert isinstance(loader, torch.utils.data.DataLoader)
    assert isinstance(loader.dataset, torch.utils.data.IterableDataset)


@pytest.mark.parametrize("release", NAMES)
def test_the_package_keeps_its_names(release):
    assert set(NAMES[release]["exported"]) <= set(ss.__all__)
    assert not missing(ss, " ".join(NAMES[release]["exported"]))


@pytest.mark.parametrize("release", NAMES)
def test_errors_keep_their_bases_and_places(release):
    for name, bases in NAMES[release]["errors"].items():
        assert set(bases) <= set(surface.bases(name)), name
    assert not missing(ss.InputError("reason"), "file line field")
    assert not missing(ss.CorruptDataError("reason"), "shard offset")


def test_objects_keep_their_attributes(tmp_path):
    progress = []
    done = ss.convert(conversions.RAW / "rows.jsonl", tmp_path, workers=0, progress=progress.append)
    for conversion in (done, progress[0]):
        assert not missing(conversion, "samples files input_bytes reused skipped skipped_url")
    dataset = ss.Dataset(tmp_path)
    assert not missing(dataset.source, "__len__ __getitem__ __iter__ lengths schema stats classes")
    assert not missing(dataset.source.stats["score"], "count mean std min max")
    assert not missing(ss.Loader(dataset), "__len__ epoch step")
    added = ss.add_fields(tmp_path, lambda sample: {"one": 1}, workers=0, progress=progress.append)
    assert not missing(added, "fields stored_bytes samples reused")
    assert not missing(progress[-1], "samples total")
    assert not missing(ss.Recipe.load(SECOND / "recipe.yaml"), "names sources phases")


@slow
def test_metrics_and_json_output_keep_their_keys():
    now = surface.keys_2()
    for then in NAMES.values():
        assert {name: lost for name, keys in then["keys"].items() if (lost := set(keys) - set(now[name]))} == {}


@slow
@pytest.mark.parametrize(
    ("library", "name"), [("transformers", "Trainer"), ("trl", "SFTTrainer"), ("trl", "DPOTrainer")]
)
def test_a_hugging_face_trainer_is_still_a_trainer_with_its_arguments(library, name):
    stock = getattr(pytest.importorskip(library), name)
    ours = surface.find(f"streamshard.integrations.{library}", name)
    assert issubclass(ours, stock)
    now = surface.parameters(ours)
    passes_all_on = [kind for kind, _ in now.values() if kind != "KEYWORD_ONLY"] == ["VAR_POSITIONAL", "VAR_KEYWORD"]
    assert passes_all_on or list(now)[: len(surface.parameters(stock))] == list(surface.parameters(stock))


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in COMMANDS for name in COMMANDS[release]])
def test_a_command_keeps_its_arguments_and_flags(release, name):
    then, now = COMMANDS[release][name], surface.command_line(name)
    count = len(then["arguments"])
    for (nargs, required), (nargs_now, required_now) in zip(then["arguments"], now["arguments"][:count], strict=True):
        assert nargs_now in (nargs, -1) and required_now <= required
    assert not any(required for _, required in now["arguments"][count:])
    assert not then["flags"].keys() - now["flags"].keys()
    for flag, was in then["flags"].items():
        today = now["flags"][flag]
        assert today["takes a value"] == was["takes a value"], flag
        assert today["repeats"] >= was["repeats"], flag
        assert today["choices"] is None or (was["choices"] and set(was["choices"]) <= set(today["choices"])), flag
        # A flag without a default of its own leaves it to the function, whose defaults are pinned too.
        assert today["default"] in (was["default"], None), flag
    required = [{flag for flag, facts in version["flags"].items() if facts["required"]} for version in (now, then)]
    assert required[0] <= required[1]
