"""The public names, arguments, flags and keys, described so that one version can be compared with another."""

import functools
import importlib
import inspect
import json

import click

import streamshard as ss
from streamshard.cli import main
from tests.golden.pins import FIRST, SECOND, command

CALLABLES = {
    "streamshard": [
        *("convert", "merge", "mix", "open", "Writer", "Writer.write", "Writer.write_table", "Dataset", "Loader"),
        *(f"Source.{name}" for name in ("take", "select", "where", "split", "balanced", "weighted", "sampled")),
        *(f"Dataset.{name}" for name in ("set_epoch", "seek", "ids", "state_dict", "load_state_dict")),
        *(f"Loader.{name}" for name in ("set_epoch", "seek", "metrics", "state_dict", "load_state_dict")),
        *("transforms.causal_lm", "transforms.normalize"),
        *("distributed.loss_scale", "distributed.should_stop", "distributed.check_agreement"),
    ],
    "streamshard.integrations.accelerate": ["prepare"],
    "streamshard.integrations.fabric": ["setup"],
    "streamshard.integrations.lightning": ["DataModule", "DataModule.state_dict", "DataModule.load_state_dict"],
}
# The second release left the integrations' arguments as they were.
CALLABLES_2 = {
    "streamshard": [
        *CALLABLES["streamshard"],
        *("add_fields", "Phase", "Recipe", "Recipe.load", "Source.truncate", "Source.subset", "Source.exclude"),
        *("Dataset.steps_of", "Dataset.save_plan", "Loader.consumed", "transforms.seq2seq", "transforms.preference"),
    ]
}


def find(module, name):
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def parameters(function):
    """Each parameter's kind, and its default as text, in the order of the signature."""
    return {
        name: [one.kind.name, None if one.default is one.empty else repr(one.default)]
        for name, one in inspect.signature(function).parameters.items()
    }


def bases(name):
    return [kind.__name__ for kind in getattr(ss, name).__mro__]


def _flag(option):
    plain = isinstance(option.default, str | int | float) and option.default is not False
    return {
        "takes a value": not option.is_flag,
        "repeats": option.multiple,
        "required": option.required,
        "choices": list(option.type.choices) if isinstance(option.type, click.Choice) else None,
        "default": option.default if plain else None,
    }


def command_line(name):
    """The positional arguments and flags of a command, or for an empty name those of the program itself."""
    context = click.Context(main, **main.context_settings)
    params = (main.get_command(context, name) if name else main).get_params(context)
    options = [one for one in params if isinstance(one, click.Option)]
    return {
        "arguments": [[one.nargs, one.required] for one in params if isinstance(one, click.Argument)],
        "flags": {flag: _flag(one) for one in options for flag in one.opts + one.secondary_opts},
    }


def _paths(value, above=""):
    if isinstance(value, list):
        return {path for item in value for path in _paths(item, above)}
    items = value.items() if isinstance(value, dict) else ()
    return {path for key, item in items for path in (above + key, *_paths(item, f"{above}{key}."))}


def keys():
    """The dotted keys of `metrics()` and of what the commands print as JSON."""
    url = FIRST / "tokens"
    loader = ss.Loader(ss.Dataset(url, batch_size=100))
    next(iter(loader))
    results = {
        "metrics": loader.metrics(),
        "info": json.loads(command("info", url, "--json")),
        "plan": json.loads(command("plan", url, "--json")),
        "cursor": json.loads(command("cursor", loader.state_dict()["cursor"], url, "--json")),
    }
    return {name: sorted(_paths(result)) for name, result in results.items()}


def keys_2():
    """The same, with those of recipes, `find` and field groups."""
    file, options = SECOND / "recipe.yaml", ("--pack", 32, "--batch-size", 4)
    loader = ss.Loader(ss.Dataset(ss.Recipe.load(file), pack=32, batch_size=4))
    loader.seek(5)
    cursor = loader.state_dict()["cursor"]
    lines = {
        "info of groups": ("info", SECOND / "talks"),
        "plan of a recipe": ("plan", file, *options),
        "cursor of a recipe": ("cursor", cursor, file),
        "find": ("find", file, "--source", "web", "--id", 3, "--cursor", cursor),
    }
    return keys() | {name: sorted(_paths(json.loads(command(*line, "--json")))) for name, line in lines.items()}
