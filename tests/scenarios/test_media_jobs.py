"""Jobs on speech, images and video, from raw files through training to an exact resume."""

import copy
import io

import pytest
import soundfile
import torch
from PIL import Image

import streamshard as ss
from tests.decode.pictures import picture
from tests.full import slow
from tests.raw_media import RATE, write_photos, write_speech, write_videos

pytestmark = slow
FRAME = 100


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def trained_and_resumed(dataset, model, loss_of):
    """The batches of an epoch, once a run that resumes at step 3 with other workers has reached the same weights."""

    def run(workers, saved=None):
        own, loader = copy.deepcopy(model), ss.Loader(dataset(), num_workers=workers)
        parts, steps = [own, optimizer := torch.optim.Adam(own.parameters(), 0.05), loader], []
        for part, state in zip(parts, saved, strict=True) if saved else ():
            part.load_state_dict(state)
        for batch in loader:
            optimizer.zero_grad()
            (loss := loss_of(own, batch)).backward()
            optimizer.step()
            steps.append((batch, loss.item()))
            if loader.step == 3:
                saved = copy.deepcopy([part.state_dict() for part in parts])
        return own, steps, saved

    whole, steps, saved = run(0)
    resumed, rest, _ = run(2, saved)
    assert len(rest) > 2
    assert [loss for _, loss in rest] == [loss for _, loss in steps[3:]]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert loss_of(whole, steps[0][0]) < steps[0][1]
    return [batch for batch, _ in steps]


def ctc_loss(model, batch):
    spectra = torch.fft.rfft(batch["data"].unflatten(1, (-1, FRAME))).abs().log1p()
    scores = model(spectra).log_softmax(-1).transpose(0, 1)
    return torch.nn.functional.ctc_loss(
        scores, batch["tokens"].long(), batch["data_lengths"] // FRAME, batch["tokens_lengths"]
    )


def test_speech_trains_within_both_budgets_and_resumes_exactly(tmp_path):
    manifest, url = write_speech(tmp_path / "raw"), tmp_path / "speech"
    cut = {"file": "audio_filepath", "offset": "offset", "duration": "duration"}
    ss.convert(manifest, url, tokenizer="bytes", length=["duration_ms", "tokens"], workers=0, **cut)
    settings = {"max_tokens": {"duration_ms": 6000, "tokens": 50}, "decode": {"data": ss.decode.Audio(RATE)}, "seed": 1}
    batches = trained_and_resumed(lambda: ss.Dataset(url, **settings), torch.nn.Linear(FRAME // 2 + 1, 256), ctc_loss)
    assert 4000 < max(batch["data"].numel() * 1000 / RATE for batch in batches) <= 6000
    assert 35 < max(batch["tokens"].numel() for batch in batches) <= 50
    assert sum(len(batch["data"]) for batch in batches) == 48
    recorded = sum(soundfile.info(tmp_path / "raw" / name).frames for name in ("0.wav", "1.flac", "2.wav"))
    assert sum(batch["data_lengths"].sum() for batch in batches) == recorded


def add_aspect(sample):
    width, height = Image.open(io.BytesIO(sample["data"])).size
    return {**sample, "aspect": round(10 * width / height)}


def classifier():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())


def class_loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch["data"] / 255), batch["label"])


def test_random_crops_train_and_resume_exactly(tmp_path):
    table, url = write_photos(tmp_path / "raw"), tmp_path / "photos"
    for path in table.parent.glob("*.jpg"):  # With a pattern, each crop has pixels of its own.
        Image.blend(Image.open(path).resize((90, 70)), picture(90, 70), 0.3).save(path)
    ss.convert(table, url, file="path", workers=0)
    settings = {"batch_size": 6, "decode": {"data": ss.decode.Image(24, crop="random", flip=True)}}
    batches = trained_and_resumed(lambda: ss.Dataset(url, **settings), classifier(), class_loss)
    assert [batch["data"].shape for batch in batches] == [(6, 3, 24, 24)] * 8


def test_images_train_in_batches_of_one_shape_past_a_broken_one_and_resume_exactly(tmp_path):
    table, url = write_photos(tmp_path / "raw"), tmp_path / "photos"
    broken = tmp_path / "raw/7.jpg"
    broken.write_bytes(broken.read_bytes()[:-20])  # Its header is whole, so only decoding shows the damage.
    ss.convert(table, url, add_aspect, file="path", index="aspect", workers=0)
    decode = {"data": ss.decode.Image({16: (30, 48), 10: 32, 6: (48, 30)}, flip=True)}
    settings = {"batch_size": 6, "group_by": "aspect", "decode": decode, "on_error": "skip", "seed": 1}
    batches = trained_and_resumed(lambda: ss.Dataset(url, **settings), classifier(), class_loss)
    assert {batch["data"].shape[2:] for batch in batches} == {(30, 48), (32, 32), (48, 30)}
    assert sum(len(batch["label"]) for batch in batches) == 47


def test_videos_train_on_random_clips_and_resume_exactly(tmp_path):
    ss.convert(write_videos(tmp_path / "raw"), url := tmp_path / "videos", workers=0)
    decode = {"data": ss.decode.Video(8, 16, fps=8, crop="random", flip=True)}

    def loss_of(model, batch):
        brightness = (batch["data"] / 255).mean((2, 3, 4))
        return torch.nn.functional.cross_entropy(model(brightness.diff()[:, :5] * 10), batch["label"])

    batches = trained_and_resumed(lambda: ss.Dataset(url, batch_size=4, decode=decode), torch.nn.Linear(5, 2), loss_of)
    assert [batch["data"].shape for batch in batches] == [(4, 8, 3, 16, 16)] * 8
    assert sorted(torch.cat([batch["data_lengths"] for batch in batches]).tolist()) == [7] * 2 + [8] * 30
