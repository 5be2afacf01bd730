"""Decoded images have Pillow's pixels, whatever their format."""

import struct

import numpy as np
import pytest
import torch
from PIL import Image

import streamshard as ss
from tests.datasets import write_samples
from tests.decode.pictures import center_crop, difference, encoded, picture, shown, stored, untidy
from tests.full import slow


def decoded(url, decoder, **options):
    (batch,) = ss.Loader(ss.Dataset(url, batch_size=1000, shuffle=False, decode={"data": decoder}, **options))
    return batch["data"]


def test_untidy_files_give_the_picture_that_they_show(tmp_path):
    files = untidy()
    images = decoded(stored(tmp_path, [file for file, _ in files.values()]), ss.decode.Image((40, 56), crop=None))
    assert (images.shape, images.dtype, images.is_contiguous()) == ((len(files), 3, 40, 56), torch.uint8, True)
    for image, (name, (_, expected)) in zip(images, files.items(), strict=True):
        assert difference(image, expected.resize((56, 40), Image.BILINEAR)) < 2, name


@pytest.mark.parametrize("resize", [None, 73])
def test_the_middle_is_torchvisions_at_every_scale(tmp_path, resize):
    sizes = [(64, 64), (30, 50), (100, 75), (171, 333), (500, 375), (1501, 1003), (1000, 70)]
    files = [encoded(picture(*size), quality=90) for size in sizes]
    for image, file in zip(decoded(stored(tmp_path, files), ss.decode.Image(64, resize=resize)), files, strict=True):
        assert difference(image, center_crop(shown(file), 64, resize)) < 3


@pytest.mark.parametrize("grain", [1, 3, 7, 20])
def test_harsh_pictures_keep_pillows_pixels(tmp_path, grain):
    random, files = np.random.default_rng(0), []
    for size in [(170, 170), (201, 333), (337, 339), (668, 668), (1201, 300)]:
        blocks = random.integers(0, 2, (size[1] // grain, size[0] // grain, 3), np.uint8) * 255
        files.append(encoded(Image.fromarray(blocks).resize(size, Image.NEAREST), quality=90))
    for image, file in zip(decoded(stored(tmp_path, files), ss.decode.Image(64)), files, strict=True):
        assert difference(image, center_crop(shown(file), 64)) < 3


def test_random_crops_have_torchvisions_areas_and_shapes_and_half_are_flipped(tmp_path):
    across, down = np.meshgrid(np.arange(256), np.arange(256))
    coordinates = Image.fromarray(np.dstack([across, down, down]).astype(np.uint8))
    images = decoded(stored(tmp_path, [encoded(coordinates, "PNG")] * 400), ss.decode.Image(32, "random", flip=True))
    width = (images[:, 0, 0, -1].float() - images[:, 0, 0, 0]) * 32 / 31
    height = (images[:, 1, -1, 0].float() - images[:, 1, 0, 0]) * 32 / 31
    area, ratio = width.abs() * height / 256**2, width.abs() / height
    assert 0.06 < area.min() < 0.1 and area.max() > 0.85 and 0.42 < area.mean() < 0.52
    assert 0.7 < ratio.min() < 0.8 and 1.25 < ratio.max() < 1.42
    assert 0.4 < (width < 0).float().mean() < 0.6
    assert abs(images[:, :2].float().mean() - 127.5) < 5


@slow
@pytest.mark.parametrize("size", [(300, 400), (1100, 900)])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1, "subsampling": 0}])
def test_a_jpegs_random_crop_equals_that_of_its_whole_pixels(tmp_path, size, options):
    jpeg, decoder = encoded(picture(*size), quality=90, **options), ss.decode.Image(96, "random", flip=True)
    fast = decoded(stored(tmp_path / "jpeg", [jpeg] * 12), decoder)
    plain = decoded(stored(tmp_path / "bmp", [encoded(shown(jpeg), "BMP")] * 12), decoder)
    assert (fast.float() - plain).abs().mean((1, 2, 3)).max() < 2


def test_hugging_faces_structs_and_lists_of_images(tmp_path):
    file = encoded(picture(60, 40))
    samples = [{"image": {"bytes": file, "path": None}, "views": [file] * count} for count in (2, 0, 3)]
    decode = dict.fromkeys(["image", "views"], ss.decode.Image(16))
    (batch,) = ss.Dataset(write_samples(tmp_path, samples), batch_size=3, shuffle=False, decode=decode)
    assert (batch["views"].shape, batch["views_lengths"].tolist()) == ((3, 3, 3, 16, 16), [2, 0, 3])
    assert torch.equal(batch["views"][2], batch["image"])
    assert not batch["views"][0, 2].any()


def test_each_group_has_its_size(tmp_path):
    samples = [{"data": encoded(picture(30, 20)), "shape": ["wide", "tall"][number % 2]} for number in range(8)]
    url, sizes = write_samples(tmp_path, samples, index=["shape"]), {"wide": (8, 16), "tall": (16, 8)}
    for batch in ss.Dataset(url, batch_size=2, group_by="shape", decode={"data": ss.decode.Image(sizes)}):
        assert batch["data"].shape[2:] == sizes[batch["shape"][0]]
    with pytest.raises(ss.SettingsError, match="no entry for the group 'tall'"):
        list(ss.Dataset(url, batch_size=2, group_by="shape", decode={"data": ss.decode.Image({"wide": 8})}))
    with pytest.raises(ss.SettingsError, match="needs group_by"):
        ss.Dataset(url, batch_size=2, decode={"data": ss.decode.Image(sizes)})


def damaged_in_the_middle(**options):
    file = encoded(picture(200, 200), **options)
    return file[: len(file) // 2] + b"\xff\xc4\0\1" + file[len(file) // 2 :]


def claiming_size(side):
    file = bytearray(encoded(picture(16, 16)))
    struct.pack_into(">HH", file, file.index(b"\xff\xc0") + 5, side, side)
    return bytes(file)


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        (claiming_size(60_000), "more than the limit of 80,000,000"),
        (claiming_size(60_000) + b" ", "than the limit of 80,000,000"),
        (encoded(picture(200, 200))[:2000], "truncated"),
        (damaged_in_the_middle(), "broken data stream"),
        (damaged_in_the_middle(progressive=True), "broken data stream"),
        (b"<html>Not found</html>", "no image in a known format"),
        (b"", "it is empty"),
        (None, "it is null"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_decoded_names_its_sample(tmp_path, file, reason):
    url = stored(tmp_path, [encoded(picture(9, 9)), file])
    with pytest.raises(ss.InputError, match=f'In sample 1, "data" cannot be decoded: .*{reason}'):
        decoded(url, ss.decode.Image(8))


@pytest.mark.parametrize(
    "arguments",
    [
        {"size": 0},
        {"size": (1, 2, 3)},
        {"size": 8, "crop": "middle"},
        {"size": 8, "resize": 4},
        {"size": 8, "crop": "random", "resize": 9},
        {"size": 8, "scale": (0.5, 1)},
        {"size": 8, "crop": "random", "ratio": (2, 1)},
        {"size": 8, "flip": "yes"},
    ],
    ids=str,
)
def test_an_argument_that_cannot_take_effect_is_refused(arguments):
    with pytest.raises(ss.SettingsError, match=list(arguments)[-1]):
        ss.decode.Image(**arguments)


@slow
def test_a_pretrained_resnet_gives_the_same_answers(tmp_path):
    transformers, matplotlib = pytest.importorskip("transformers"), pytest.importorskip("matplotlib.cbook")
    try:
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    except OSError:
        pytest.skip("needs microsoft/resnet-50 from the Hugging Face Hub")
    photo = Image.open(matplotlib.get_sample_data("grace_hopper.jpg"))
    files = [encoded(photo.resize((side, side * 600 // 512)), quality=90) for side in (300, 512, 1100, 2300)]
    ours = decoded(stored(tmp_path, files), ss.decode.Image(224, resize=256))
    pillows = torch.from_numpy(np.stack([center_crop(shown(file), 224, 256) for file in files])).permute(0, 3, 1, 2)
    with torch.no_grad():
        first, second = (model((images / 255 - 0.45) / 0.226).logits for images in (ours, pillows))
    assert first.argmax(1).tolist() == second.argmax(1).tolist()
    assert torch.cosine_similarity(first - first.mean(), second - second.mean()).min() > 0.98
