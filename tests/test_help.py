"""`help()` on a public name is enough to use it."""

import inspect
import operator
import re
import textwrap

import pytest

import streamshard as ss
from tests.cli.running import main

MEMBERS = {
    "Source": "schema stats classes lengths take select where truncate windows split subset exclude balanced weighted "
    "sampled",
    "Writer": "write write_table",
    "Recipe": "load",
    "Dataset": "set_epoch seek ids steps_of save_plan state_dict load_state_dict",
    "Loader": "set_epoch seek consumed metrics state_dict load_state_dict",
    "decode": " ".join(ss.decode.__all__),
    "transforms": "causal_lm seq2seq preference normalize",
    "distributed": "loss_scale should_stop check_agreement",
}
PUBLIC = [name for name in ss.__all__ if not inspect.ismodule(getattr(ss, name))]
PUBLIC += [f"{owner}.{name}" for owner, names in MEMBERS.items() for name in names.split()]


def arguments_of(public):
    if public is ss.Source:  # Users get one from ss.open, and never call the class.
        return []
    function = public.__init__ if inspect.isclass(public) else public
    if not inspect.isfunction(function):
        return []
    return [name for name in inspect.signature(function).parameters if name != "self"]


@pytest.mark.parametrize("name", PUBLIC)
def test_the_help_of_a_public_name_has_each_argument_and_an_example(name):
    public = operator.attrgetter(name)(ss)
    text, _, example = inspect.cleandoc(public.__doc__ or "").partition("\nExample:\n")
    assert sorted(re.findall(r"^    \**(\w+): ", text, re.MULTILINE)) == sorted(arguments_of(public))
    assert not re.search(r"docs/|\.md\b|see the doc", text, re.IGNORECASE)
    assert name.split(".")[-1] in example or name == "Source"
    compile(textwrap.dedent(example), name, "exec")


def test_the_help_of_convert_has_every_option_of_its_command():
    names = [parameter.name for parameter in main.commands["convert"].params]
    assert [name for name in names if not re.search(rf"`{name}`|^ +{name}: ", ss.convert.__doc__, re.MULTILINE)] == []
