import json
import subprocess
import sys

import fsspec
import pytest
import torch

import streamshard as ss
from tests.cli.running import failure, lines, output, run
from tests.datasets import write_samples
from tests.format.forging import edit_manifest
from tests.specified import manifest_of


def save_tokenizer(path, words):
    tokenizers = pytest.importorskip("tokenizers")
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, "a"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made.add_special_tokens(["</s>"])
    made.save(str(path))
    return path


def test_ids_come_in_their_order_without_the_filler(tmp_path):
    write_samples(tmp_path, [{"n": n} for n in range(500)], block_size=200)
    assert lines("cat", tmp_path, "--ids", "[499, -1, 3]", "--with-ids") == [{"_id": n, "n": n} for n in (499, 3)]
    only = run("cat", tmp_path, "--ids", "-1,-1")
    assert (only.exit_code, only.stdout, "2 fillers" in only.stderr) == (0, "", True)
    assert "no sample -2" in failure("cat", tmp_path, "--ids", "-2")
    assert "no tokens" in failure("cat", tmp_path, "--decode")


def test_decoding_hides_no_id(tmp_path):
    write_samples(tmp_path, [{"tokens": [0xC3, 0xA9, 0xFF, -100, 999, 256]}, {"tokens": None}, {"tokens": []}])
    assert "--tokenizer" in failure("cat", tmp_path, "--decode")
    texts = [sample["tokens"] for sample in lines("cat", tmp_path, "--tokenizer", "bytes")]
    assert texts == ["é\\xff<-100><999><eos>", None, ""]


def test_decoding_uses_the_recorded_tokenizer_unless_it_has_changed(tmp_path):
    file, data = save_tokenizer(tmp_path / "t.json", "ab"), tmp_path / "data"
    ss.convert([{"text": "b a"}], data, tokenizer=file, eos=True, keep="tokens", workers=0)
    assert lines("cat", data, "--decode") == [{"tokens": "b a </s>"}]
    save_tokenizer(file, "abc")
    assert "4 ids now" in failure("cat", data, "--decode")
    assert lines("cat", data, "--tokenizer", file) == [{"tokens": "b a c"}]


def test_a_dataset_cannot_send_the_reader_to_another_server(tmp_path, proxy):
    ss.convert([{"text": "a"}], tmp_path, tokenizer="bytes", workers=0)
    edit_manifest(tmp_path, lambda manifest: setattr(manifest.tokenizer, "name", f"{proxy.endpoint}/t.json"))
    assert "only on request" in failure("cat", tmp_path, "--decode")
    assert proxy.counts()["requests"] == 0


def test_a_remote_tokenizer_is_fetched_through_faults(tmp_path, s3, proxied, proxy):
    files, path = fsspec.url_to_fs(s3.url, **s3.options)
    files.pipe_file(f"{path}/tokenizer.json", save_tokenizer(tmp_path / "t.json", "ab").read_bytes())
    files.pipe_file(f"{path}/tokenizer_config.json", b'{"eos_token": "b"}')
    for number, name in enumerate([s3.url, f"{s3.url}/tokenizer.json"]):
        proxy.set(kinds=["reset"], times=2)
        data = tmp_path / str(number)
        ss.convert([{"text": "a"}], data, tokenizer=name, eos=True, workers=0, storage_options=proxied.options)
        assert lines("cat", data, "--decode", "--storage-options", json.dumps(s3.options))[0]["tokens"] == "a b"


def test_a_signed_tokenizer_url_leaves_no_secret_behind(tmp_path, s3):
    files, path = fsspec.url_to_fs(s3.url, **s3.options)
    files.pipe_file(f"{path}/t.json", save_tokenizer(tmp_path / "t.json", "ab").read_bytes())
    url, missing = (files.url(f"{path}/{name}") for name in ("t.json", "missing.json"))
    ss.convert([{"text": "a"}], tmp_path / "data", tokenizer=url, workers=0)
    with pytest.raises(ss.SettingsError, match=r"missing\.json") as caught:
        ss.convert([{"text": "a"}], tmp_path / "other", tokenizer=missing, workers=0)
    for given, seen in [(url, manifest_of(tmp_path / "data").tokenizer.name), (missing, str(caught.value))]:
        assert given.partition("Signature=")[2][:12] not in seen


def test_bfloat16_is_shown_and_exported_without_torch(tmp_path):
    data = write_samples(tmp_path / "data", [{"x": torch.ones(2, dtype=torch.bfloat16)}])
    assert output("cat", data) == '{"x": [1.0, 1.0]}\n'
    script = """
import sys
from streamshard.__main__ import main
for command in (["cat"], ["info"], ["export", "-o", "a.jsonl"], ["export", "-o", "a.parquet"]):
    main([*command, "data"], standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL, cwd=tmp_path)
