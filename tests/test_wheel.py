"""The built wheel, installed away from the checkout, does the main job."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.full import slow

ROOT = Path(__file__).resolve().parent.parent

READ_AND_RESUME = """
import json
import streamshard as ss

def loader(workers):
    return ss.Loader(ss.Dataset("dataset", max_tokens=256, seed=1), num_workers=workers)

def texts(batch):
    return [bytes(row[:length].tolist()).decode() for row, length in zip(batch["tokens"], batch["tokens_lengths"])]

first, second, epoch = loader(2), loader(0), []
for batch in first:
    epoch.append(texts(batch))
    if len(epoch) == 5:
        second.load_state_dict(first.state_dict())
print(json.dumps({"module": ss.__file__, "epoch": epoch, "resumed": [texts(batch) for batch in second]}))
"""
pytestmark = slow


def run(folder: Path, *command: str | Path) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def site_packages(environment: Path) -> Path:
    return next(environment.glob("lib/python*/site-packages"))


@pytest.fixture(scope="module")
def environment(tmp_path_factory) -> Path:
    """A new virtual environment with the wheel in it. It borrows the dependencies, so that nothing is downloaded."""
    folder = tmp_path_factory.mktemp("wheel")
    # Built from a copy, since setuptools would leave build/ in the checkout and pack what an earlier build left there.
    source = folder / "source"
    shutil.copytree(ROOT / "streamshard", source / "streamshard", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(folder, sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source)
    shutil.rmtree(source)

    environment = folder / "environment"
    venv.create(environment, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python"]
    run(folder, *pip, "install", "--no-deps", "--no-index", *folder.glob("*.whl"))
    # A folder named in a .pth file has its own .pth files ignored, so the editable install stays out of reach.
    (site_packages(environment) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return environment


def test_the_installed_wheel_converts_streams_and_resumes(environment, tmp_path):
    texts = [f"sample {number} " + "é" * (number % 40) for number in range(300)]
    (tmp_path / "raw.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    convert = ["convert", "raw.jsonl", "-o", "dataset", "--text", "text", "--tokenizer", "bytes"]
    run(tmp_path, environment / "bin" / "streamshard", *convert)

    result = json.loads(run(tmp_path, environment / "bin" / "python", "-c", READ_AND_RESUME))

    assert Path(result["module"]).is_relative_to(environment)
    assert sorted(text for batch in result["epoch"] for text in batch) == sorted(texts)
    assert result["resumed"] == result["epoch"][5:]
    # Checked here, since a test of its own could build the wheel again in another pytest process.
    assert (site_packages(environment) / "streamshard" / "py.typed").exists()
