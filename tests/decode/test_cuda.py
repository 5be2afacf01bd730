"""Decoding on a GPU gives the CPU's pixels. Without one, Triton's interpreter runs all but the decoding call."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.datasets import assert_resumes_at_every_step
from tests.decode.pictures import encoded, picture, shown, stored, untidy
from tests.full import slow
from tests.internals.reading import decode_on_the_cpu
from tests.processes import ROOT


@pytest.fixture(params=[pytest.param("cpu", marks=slow), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    pytest.importorskip("triton")
    if request.param == "cuda":
        pytest.importorskip("torchcodec")
        return "cuda"
    if torch.cuda.is_available():
        pytest.skip("Triton cannot both interpret and compile in one process")

    def decode_jpegs(files, _):
        try:
            return [torch.from_numpy(np.array(shown(bytes(file)))).permute(2, 0, 1) for file in files]
        except OSError as error:
            raise RuntimeError("nvJPEG failed") from error

    decode_on_the_cpu(monkeypatch, decode_jpegs)
    return "cpu"


def levels_apart(url, decoder, device, **options):
    def epoch(**loader_options):
        dataset = ss.Dataset(url, batch_size=8, decode={"data": decoder}, **options)
        return torch.cat([batch["data"].cpu().float() for batch in ss.Loader(dataset, **loader_options)])

    return (epoch(device=device) - epoch()).abs().mean((1, 2, 3))


@pytest.mark.parametrize(
    "decoder",
    [ss.decode.Image((6, 260), "random", flip=True), ss.decode.Image(12, resize=14), ss.decode.Image((9, 17), None)],
    ids=["random", "center", "stretched"],
)
def test_the_kernel_crops_scales_and_flips_as_the_cpu_does(tmp_path, device, decoder):
    url = stored(tmp_path, [encoded(picture(*size), quality=95) for size in [(23, 17), (10, 8), (17, 20)] * 2])
    assert levels_apart(url, decoder, device).max() < (1 if device == "cpu" else 3)


def test_untidy_files_go_through_the_cpu(tmp_path, device):
    url = stored(tmp_path, [file for name, (file, _) in untidy().items() if name != "a line"])
    assert levels_apart(url, ss.decode.Image(12, "random", scale=(0.01, 0.02)), device).max() < 3


@pytest.mark.filterwarnings("ignore:Skipped", "ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", [None, 1])
def test_a_damaged_file_is_named_or_skipped_and_transforms_get_the_devices_batch(tmp_path, device, readers, workers):
    files = [encoded(picture(12, 12))] * 6
    files[3] = files[3][:165] + bytes(40) + files[3][-2:]
    url, seen = stored(tmp_path, files), []

    def loader(**options):
        options |= {"sample_transform": dict} if workers else {}
        dataset = ss.Dataset(url, batch_size=2, shuffle=False, decode={"data": ss.decode.Image(4)}, **options)
        return ss.Loader(dataset, device=device, num_workers=workers)

    stopping = loader()
    with pytest.raises(ss.InputError, match="In sample 3"):
        list(stopping)
    assert stopping.step == 1
    skipping = loader(on_error="skip", transform=lambda batch: seen.append(batch["data"].device.type) or batch)
    assert [batch["number"].tolist() for batch in skipping] == [[0, 1], [2], [4, 5]]
    assert (seen, skipping.metrics()["skipped_samples"]) == ([device] * 3, 1)


def test_a_resume_gives_the_same_pixels(tmp_path, device):
    url = stored(tmp_path, [encoded(picture(8, 8, seed)) for seed in range(4)])
    decode = {"data": ss.decode.Image(3, "random", flip=True)}
    assert_resumes_at_every_step(lambda: ss.Loader(ss.Dataset(url, batch_size=2, decode=decode), device=device))


COMPILING = """
import triton
from triton.backends.compiler import GPUTarget
from tests.internals.reading import resize_kernel_source

print(len(triton.compile(resize_kernel_source(), target=GPUTarget("cuda", 90, 32)).asm["cubin"]))
"""


@slow
def test_the_kernel_compiles_for_an_h100(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILING], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 1000
