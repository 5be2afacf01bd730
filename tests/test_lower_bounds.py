import re

from tests.processes import ROOT

FRAMEWORKS = {"accelerate", "lightning", "ray", "torchcodec", "transformers", "trl"}  # None is installed there.


def test_the_oldest_environment_has_every_lower_bound():
    """Else tools/oldest would vouch for other versions than the ones that pip admits."""
    project = (ROOT / "pyproject.toml").read_text().split("[project]")[1]
    oldest = (ROOT / "requirements/oldest.txt").read_text() + (ROOT / "tools/oldest").read_text()
    pinned = dict(re.findall(r"([\w-]+)==?(\d[\d.]*)", oldest.replace("pytorch", "torch")))
    bounds = re.findall(r'"([\w-]+)>=([\d.]+)"', project.replace('requires-python = "', '"python'))
    assert {"python", "torch"} <= {name for name, _ in bounds}
    for name, bound in bounds:
        assert name in FRAMEWORKS or f"{pinned[name]}.".startswith(f"{bound}."), name
