"""Chats with images get their processor's tokens and pixels, and no image leaves its tokens."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import streamshard as ss
from streamshard import InputError, SettingsError
from tests import vision_language as vl
from tests.full import slow
from tests.integrations.conftest import require

pytestmark = slow
FAMILIES = ["smolvlm", "llava"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    require("transformers")
    folder = tmp_path_factory.mktemp("vision")
    table = vl.write_chats(folder / "raw")
    for family in FAMILIES:
        processor = vl.save_processor(folder / f"{family}-processor", family)
        ss.convert(table, folder / family, chat="messages", file="images", processor=processor, workers=0)
    return folder


def convert(folder, inputs, url, family="smolvlm", **options):
    ss.convert(inputs, url, chat="messages", processor=folder / f"{family}-processor", workers=0, **options)
    return ss.open(url)


def transform_of(folder, family="smolvlm"):
    return ss.transforms.causal_lm(processor=folder / f"{family}-processor")


def by_processor(folder, family, sample):
    processor = vl.processor_in(folder / f"{family}-processor")
    text = processor.apply_chat_template(sample["messages"])
    return processor(
        text=[text], images=[vl.opened(sample["images"])] if sample["images"] else None, return_tensors="pt"
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_are_the_processors_and_only_answers_are_learned(folder, family):
    tokenizer = vl.processor_in(folder / f"{family}-processor").tokenizer
    for stored, given in zip(ss.open(folder / family), vl.chats(), strict=True):
        assert stored["tokens"].tolist() == by_processor(folder, family, given)["input_ids"][0].tolist()
        answer = given["messages"][1]["content"][0]["text"]
        assert tokenizer.decode(stored["tokens"][stored["loss_mask"]]) == f"{answer}<end_of_utterance>"
        assert stored["data"] == given["images"]


def test_hugging_face_records_in_parquet_survive_keep(folder, tmp_path):
    rows = [one | {"images": [{"bytes": file, "path": None} for file in one["images"]]} for one in vl.chats()]
    kind = pa.struct({"type": pa.string(), "text": pa.string()})
    turns = pa.list_(pa.struct({"role": pa.string(), "content": pa.list_(kind)}))
    schema = pa.schema({"messages": turns, "images": pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()}))})
    pq.write_table(pa.Table.from_pylist(rows, schema), tmp_path / "raw.parquet")
    for number, options in enumerate([{}, {"file": "images"}, {"keep": "tokens"}]):
        source = convert(folder, tmp_path / "raw.parquet", tmp_path / str(number), **options)
        for stored, same in zip(source, ss.open(folder / "smolvlm"), strict=True):
            assert (stored["tokens"].tolist(), stored["data"]) == (same["tokens"].tolist(), same["data"])


def test_a_spelled_placeholder_is_one_only_where_no_part_is(folder, tmp_path):
    turns = [vl.chat(1, "Why?"), vl.chat(0, "<image>Why?"), vl.chat(1, "<image>")]
    source = convert(folder, [{"messages": one, "image": vl.png(0)} for one in turns], tmp_path)
    parts, spelled, both = (sample["tokens"].tolist() for sample in source)
    assert spelled == parts
    assert both.count(vl.IMAGE_TOKEN) == parts.count(vl.IMAGE_TOKEN)
    assert len(both) - len(parts) == len("<image>") - len("Why?")


@pytest.mark.parametrize(
    ("turns", "images", "reason"),
    [
        (vl.chat(2), [vl.png(0)], "differ in number: 2 and 1"),
        (vl.chat(0), [vl.png(0)], "differ in number: 0 and 1"),
        (vl.chat(0, "<image>"), [], "differ in number: 1 and 0"),
        (vl.chat(1), [vl.png(0)[:70]], "image 1 cannot be read"),
        (vl.chat(1), ["0.png"], "--file images"),
    ],
    ids=range(5),
)
def test_bad_records(folder, tmp_path, turns, images, reason):
    samples = [vl.chats()[0], {"messages": turns, "images": images}]
    with pytest.raises(InputError, match=reason):
        convert(folder, samples, tmp_path / "stopped")
    assert len(convert(folder, samples, tmp_path / "skipped", on_error="skip")) == 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("batching", [{"batch_size": 3}, {"max_tokens": 128}, {"batch_size": 2, "pack": 64}], ids=str)
def test_a_batch_has_its_samples_tiles_in_order_and_no_others(folder, family, batching):
    wanted = [by_processor(folder, family, sample).get("pixel_values") for sample in vl.chats()]
    seen = []
    for batch in ss.Loader(
        ss.Dataset(folder / family, with_ids=True, transform=transform_of(folder, family), **batching)
    ):
        ids = [id for id in batch["_id"].flatten().tolist() if id >= 0]
        tiles = [wanted[id].reshape(-1, 3, 16, 16) for id in ids if wanted[id] is not None]
        assert ("pixel_values" in batch) == bool(tiles)
        assert not tiles or torch.equal(batch["pixel_values"].reshape(-1, 3, 16, 16), torch.cat(tiles))
        seen += ids
    assert sorted(seen) == list(range(7))


@pytest.mark.parametrize("batching", [{"batch_size": 3}, {"batch_size": 2, "pack": 64}, {"batch_size": 1}], ids=str)
def test_a_skipped_sample_takes_its_images_along(folder, batching):
    def without_second(sample):
        return None if sample["data"] == vl.chats()[1]["images"] else sample

    options = {"sample_transform": without_second, "on_error": "skip", "transform": transform_of(folder, "llava")}
    batches = list(ss.Loader(ss.Dataset(folder / "llava", **options, **batching), num_workers=1))
    learned = [int(sample["loss_mask"].sum()) for sample in ss.open(folder / "llava")]
    assert sum(int((batch["labels"] != -100).sum()) for batch in batches) == sum(learned) - learned[1]
    for batch in batches:
        assert (batch["input_ids"] == vl.IMAGE_TOKEN).sum() == 4 * len(batch.get("pixel_values", ()))


def test_nothing_parts_images_from_their_tokens(folder):
    source = ss.open(folder / "smolvlm")
    with pytest.raises(SettingsError, match="with images cannot be cut"):
        len(ss.Dataset(source, batch_size=1, pack=16))
    with pytest.raises(SettingsError, match="pack_whole=False"):
        len(ss.Dataset(source, batch_size=1, pack=64, pack_whole=False))
    end = max(sample["images_end"] for sample in source)
    with pytest.raises(SettingsError, match="tokens of an image"):
        source.truncate(end - 1)
    for cut, whole in zip(source.truncate(end), source, strict=True):
        assert (cut["tokens"] == vl.IMAGE_TOKEN).sum() == (whole["tokens"] == vl.IMAGE_TOKEN).sum()
    with pytest.raises(SettingsError, match="tokens of images"):
        list(ss.Dataset(source.select("tokens", "loss_mask"), batch_size=7, transform=transform_of(folder)))
    with pytest.raises(SettingsError, match="without that media"):
        list(ss.Dataset(source, batch_size=7, transform=ss.transforms.causal_lm()))


def test_the_processors_record_decides_appends_mixes_and_the_transform(folder, tmp_path):
    larger = vl.save_processor(tmp_path / "larger-processor", "llava", side=32)
    convert(tmp_path, vl.chats(), tmp_path / "larger", "larger")
    assert len(convert(tmp_path, vl.chats(), tmp_path / "larger", "larger", append=True)) == 14
    with pytest.raises(SettingsError, match="that --processor"):
        convert(folder, vl.chats(), tmp_path / "larger", "llava", append=True)
    with pytest.raises(SettingsError, match="one --processor"):
        ss.mix([folder / "llava", tmp_path / "larger"])
    with pytest.raises(SettingsError, match="other tokens"):
        ss.Dataset(folder / "llava", batch_size=1, transform=ss.transforms.causal_lm(processor=larger))
    plain = convert(folder, [{"messages": vl.chat(0)}] * 2, tmp_path / "plain", "llava")
    (batch,) = ss.Dataset(ss.mix([plain, folder / "llava"]), batch_size=9, transform=transform_of(folder, "llava"))
    assert (len(batch["input_ids"]), len(batch["pixel_values"])) == (9, 7)


def test_a_model_with_spatial_positions_gets_no_packed_rows(folder, tmp_path):
    import transformers

    from streamshard.integrations.transformers import Trainer

    rope = {"rope_type": "default", "mrope_section": [2, 1, 1]}
    text = {"vocab_size": 270, "num_key_value_heads": 2, "rope_parameters": rope, **vl.SIZES}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen2VLForConditionalGeneration(config)
    packed = {"source": folder / "llava", "batch_size": 1, "pack": 64}
    with pytest.raises(SettingsError, match="see one another"):
        ss.Dataset(**packed, transform=ss.transforms.causal_lm(model=model))
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = Trainer(model, arguments, train_dataset=ss.Dataset(**packed, transform=transform_of(folder, "llava")))
    with pytest.raises(SettingsError, match="see one another"):
        trainer.train()


def test_a_processor_that_marks_images_gives_its_marks_and_no_packed_rows(folder, tmp_path):
    import transformers

    named = {"boi_token": "<image>", "eoi_token": "<global-img>", "image_token": "<row_1_col_1>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "smolvlm-processor", extra_special_tokens=named)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, tokenizer, chat_template=vl.TEMPLATE, image_seq_length=1)
    processor.save_pretrained(tmp_path / "gemma-processor")
    source = convert(tmp_path, vl.chats()[1:2], tmp_path / "data", "gemma")
    (batch,) = ss.Dataset(source, batch_size=1, transform=transform_of(tmp_path, "gemma"))
    for name, wanted in by_processor(tmp_path, "gemma", vl.chats()[1]).items():
        assert torch.equal(batch[name], wanted), name
    with pytest.raises(SettingsError, match="attention of their own"):
        ss.Dataset(source, batch_size=1, pack=64, transform=transform_of(tmp_path, "gemma"))
