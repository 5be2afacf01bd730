import importlib
import re
import sys

import pytest


@pytest.mark.parametrize(
    ("extra", "library"),
    [
        ("accelerate", "accelerate"),
        ("lightning", "lightning.pytorch"),
        ("transformers", "transformers"),
        ("trl", "datasets"),
    ],
)
def test_a_missing_framework_names_its_extra(extra, library, monkeypatch):
    module = f"streamshard.integrations.{extra}"
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(ModuleNotFoundError, match=re.escape(f"pip install 'streamshard[{extra}]'.")):
        importlib.import_module(module)
