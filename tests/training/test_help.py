"""help() on the training side's public names shows each argument and an example."""

import inspect
import re

import pytest

import streamshard as ss

SHARED = ("set_epoch", "seek", "state_dict", "load_state_dict")
PUBLIC = [
    ss.Dataset,
    ss.Loader,
    *(getattr(ss.Dataset, name) for name in (*SHARED, "ids", "steps_of", "save_plan")),
    *(getattr(ss.Loader, name) for name in (*SHARED, "consumed", "metrics")),
    *(getattr(ss.decode, name) for name in ss.decode.__all__),
    *filter(inspect.isfunction, (getattr(ss.transforms, name) for name in ss.transforms.__all__)),
    ss.distributed.check_agreement,
    ss.distributed.loss_scale,
    ss.distributed.should_stop,
]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__qualname__)
def test_help_shows_each_argument_and_an_example(public):
    signature = inspect.signature(public.__init__ if inspect.isclass(public) else public)
    described = re.findall(r"^    \**(\w+): ", inspect.getdoc(public), re.MULTILINE)
    assert set(described) == signature.parameters.keys() - {"self"}
    assert "Example:" in inspect.getdoc(public)
