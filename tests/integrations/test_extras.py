import importlib
import re
import sys
import types

import pytest

from tests.full import slow
from tests.processes import ROOT

LIBRARIES = ("accelerate", "lightning", "transformers", "trl")


@pytest.mark.parametrize(
    ("integration", "library"),
    [
        ("accelerate", "accelerate"),
        ("lightning", "lightning"),
        ("fabric", "lightning"),
        ("transformers", "transformers"),
        ("trl", "trl"),
    ],
)
def test_a_missing_framework_names_its_extra(integration, library, monkeypatch):
    with pytest.raises(ModuleNotFoundError, match=re.escape(f"pip install 'streamshard[{library}]'.")):
        import_beside(monkeypatch, integration, {library: None})


@pytest.mark.parametrize(
    ("integration", "library", "version"),
    [
        ("accelerate", "accelerate", "1.9.0"),
        ("fabric", "lightning", "2.5.6"),
        ("lightning", "lightning", "1.9.5.post0"),
        ("transformers", "accelerate", "0.34.2"),
        ("transformers", "transformers", "4.57.1"),
        ("trl", "transformers", "5.17.0.dev0"),
        ("trl", "trl", "0.29.0"),
    ],
)
def test_a_framework_that_is_too_old_is_refused(integration, library, version, monkeypatch):
    with pytest.raises(ImportError, match=rf"needs {library} [\d.]+ or later, and this is version {version}. Upgrade"):
        import_beside(monkeypatch, integration, {library: types.SimpleNamespace(__version__=version)})


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_oldest_versions_are_those_that_the_extras_install(library, monkeypatch):
    (bound,) = set(re.findall(rf'"{library}>=(\d+\.\d+)"', (ROOT / "pyproject.toml").read_text()))
    with pytest.raises(ImportError, match=f"needs {library} {bound} or later"):
        import_beside(monkeypatch, library, {library: types.SimpleNamespace(__version__="0.0")})


def import_beside(monkeypatch, integration, libraries):
    """Imports an integration anew, with these in place of its libraries, and stand-ins of a late version for others."""
    for name in LIBRARIES:
        monkeypatch.setitem(sys.modules, name, libraries.get(name, types.SimpleNamespace(__version__="99.0")))
    module = f"streamshard.integrations.{integration}"
    monkeypatch.delitem(sys.modules, module, raising=False)
    importlib.import_module(module)


@slow
@pytest.mark.parametrize(
    ("library", "name"), [("transformers", "Trainer"), ("trl", "SFTTrainer"), ("trl", "DPOTrainer")]
)
def test_a_hugging_face_trainer_is_a_kind_of_the_stock_one(library, name):
    stock = getattr(pytest.importorskip(library), name)
    assert issubclass(getattr(importlib.import_module(f"streamshard.integrations.{library}"), name), stock)
