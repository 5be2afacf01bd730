"""Every Python and shell block of the README and docs/ runs, in the order of its page, in a folder of small inputs."""

import io
import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
import torch
from markdown_it import MarkdownIt
from PIL import Image

import streamshard as ss
from tests import raw_text, vision_language
from tests.full import slow
from tests.inputs.test_mds import words
from tests.integrations.conftest import absent, require
from tests.models import save_model, save_tokenizer
from tests.processes import ROOT
from tests.raw_media import write_photos, write_speech, write_videos

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
MAKE_THEIR_DATASETS = {"README.md", "docs/converting.md"}
HUB_NAMES = ["openai-community/gpt2", "distilbert/distilgpt2"]  # A folder of such a name is found before the Hub.
CHAT_MODEL, TRANSLATOR = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SHELL, OUTPUT = {"sh", "bash"}, {"text", "json"}
# These install packages, or take minutes.
NOT_RUN = re.compile(r"^(pip install|tools/(benchmark|demo|test)\b)[^;&|\n#]*(#.*)?$", re.MULTILINE)
FRAMEWORK = re.compile(r"^(?:from|import) (accelerate|lightning|torchdata|transformers|trl)\b", re.MULTILINE)


def tokens_in(page):
    return MarkdownIt().parse((ROOT / page).read_text())


def blocks_in(tokens):
    """The line, language and code of each block to run. One that is neither code nor plainly output is an error."""
    for token in tokens:
        if token.type not in ("fence", "code_block", "html_block"):
            continue
        line, code = token.map[0] + 1, token.content
        if token.type == "html_block":
            assert not re.search("<pre|<code|```", code), f"line {line}: code in HTML would not be run"
        elif token.info in OUTPUT:
            assert not re.search(r"^(\$ |>>> |import |ss\.|streamshard [a-z]+ )", code, re.M), f"line {line}: not run"
        else:
            assert token.info in {"python", *SHELL}, f"line {line}: mark the block as python, sh, text or json"
            assert not re.search("https?://", code), f"line {line}: an example must run offline"
            if (code := NOT_RUN.sub("", code) if token.info in SHELL else code).strip():
                yield line, token.info, code


def write_inputs(folder):
    texts = [{"text": f"Sample {n}. " + "More words. " * (n % 9), "label": n % 3} for n in range(60)]
    questions = [{"question": f"{n} + 1?", "answer": str(n + 1)} for n in range(20)]
    files = {f"{name}/part-0.jsonl": texts for name in ("raw", "more", "held-out")} | {"questions.jsonl": questions}
    for name, samples in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    for name in ("shards", "tables"):
        (folder / name).mkdir()
    Image.new("RGB", (8, 8)).save(photo := io.BytesIO(), "JPEG")
    with tarfile.open(folder / "shards/0.tar", "w") as tar:
        for number in range(16):
            for extension, data in {"jpg": photo.getvalue(), "cls": b"1", "txt": b"black"}.items():
                member = tarfile.TarInfo(f"{number}.{extension}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    (folder / "tables/0.pb").write_bytes(b"\x0a\x05\x15\x00\x00\x80\x3f" * 3)  # Three examples whose y is 1.
    (folder / "examples").symlink_to(ROOT / "examples")
    words(folder / "mds", [b"word"] * 40)
    for name in HUB_NAMES:
        save_tokenizer(folder / name)


def write_episodes(folder):
    folder.mkdir()
    Image.new("RGB", (8, 8)).save(frame := io.BytesIO(), "PNG")
    image = {"bytes": frame.getvalue(), "path": "frame.png"}
    rows = [{"episode_index": n // 5, "observation.image": image, "action": [n / 2, 1 - n / 4]} for n in range(100)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "train.parquet")


def write_text_jobs(folder):
    require("trl")
    raw_text.write_chats(folder / "chats")
    raw_text.write_preferences(folder / "preferences")
    raw_text.write_translations(folder / "translations")
    save_model(folder / CHAT_MODEL)
    raw_text.add_chat_template(folder / CHAT_MODEL)
    raw_text.save_translator(folder / TRANSLATOR)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The working folder. Frameworks write to the environment, so all of it is put back."""
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    threads, path = torch.get_num_threads(), f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    torch.set_num_threads(1)
    with mock.patch.dict(os.environ, PATH=path, HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES=""):
        yield tmp_path
    torch.set_num_threads(threads)
    s3fs.S3FileSystem.clear_instance_cache()


def use_test_server(endpoint):
    os.environ["AWS_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL_S3"] = endpoint
    s3fs.S3FileSystem.clear_instance_cache()
    server = s3fs.S3FileSystem(endpoint_url=endpoint, skip_instance_cache=True)
    if not server.exists("bucket"):
        server.mkdir("bucket")
    elif files := server.find("bucket"):
        server.rm(files)


@pytest.mark.parametrize(
    "page", ["README.md", *(pytest.param(page, marks=slow) for page in PAGES[1:] if "```" in (ROOT / page).read_text())]
)
def test_the_examples_run(page, scratch, request):
    blocks = list(blocks_in(tokens_in(page)))
    everything = "\n".join(code for _, _, code in blocks)
    if "s3://" in everything:
        use_test_server(request.getfixturevalue("s3_endpoint"))
    if "data/train" in everything and page not in MAKE_THEIR_DATASETS:
        for url in ("data/train", "data/validation"):
            ss.convert("raw", url, tokenizer=HUB_NAMES[0], eos=True, index=["label"], workers=0)
    for name, write in {"robot": write_episodes, "speech": write_speech, "photos": write_photos}.items():
        if f"{name}/train." in everything:
            write(scratch / name)
    if "videos/train" in everything:
        write_videos(scratch / "videos/train")
    if CHAT_MODEL in everything:
        write_text_jobs(scratch)
    if VISION_MODEL in everything:
        require("trl")
        vision_language.write_chats(scratch / "visual")
        vision_language.save_processor(scratch / VISION_MODEL, "smolvlm")
        vision_language.model_of("smolvlm").save_pretrained(scratch / VISION_MODEL)
    if "$CURSOR" in everything:
        os.environ["CURSOR"] = ss.Dataset("data/train", batch_size=1, rank=0, world_size=4).state_dict(step=2)["cursor"]
    if "from_pretrained" in everything and not absent(["transformers"]):
        for name in HUB_NAMES:
            save_model(scratch / name)

    names, missing = {"__name__": "__main__"}, []
    for line, language, code in blocks:
        if lacking := absent(FRAMEWORK.findall(code)):
            missing += lacking
        elif language == "python":
            exec(compile("\n" * line + code, str(ROOT / page), "exec"), names)
        else:
            done = subprocess.run(["bash", "-euo", "pipefail", "-c", code], capture_output=True, text=True)
            assert done.returncode == 0, f"{page}:{line}\n{done.stdout}{done.stderr}"
    require(*missing)


@pytest.mark.parametrize("page", PAGES)
def test_no_block_is_passed_over_and_every_link_leads_somewhere(page):
    tokens = tokens_in(page)
    list(blocks_in(tokens))
    children = [child for token in tokens for child in token.children or ()]
    links = [child.attrs[name] for child in children for name in ("href", "src") if name in child.attrs]
    for link in (link for link in links if "://" not in link):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], link


def test_the_readme_lists_every_page_and_extra():
    readme = (ROOT / "README.md").read_text()
    extras = (ROOT / "pyproject.toml").read_text().split("[project.optional-dependencies]")[1].split("\n[")[0]
    assert [page for page in PAGES[1:] if f"]({page})" not in readme] == []
    assert [extra for extra in re.findall(r"^(\w+) =", extras, re.M) if f"`{extra}`" not in readme] == []


@pytest.mark.parametrize(
    "text",
    ["```\nx\n```", "~~~py\nx\n~~~", "    x", "- a\n  ```console\n  x\n  ```", "```text\n$ x\n```", "<pre>x</pre>"],
)
def test_code_that_would_not_be_run_is_refused(text):
    with pytest.raises(AssertionError, match="line"):
        list(blocks_in(MarkdownIt().parse(text)))


@slow
def test_the_speech_recipe_runs_when_all_transcripts_have_one_length(scratch):
    table = write_speech(scratch / "speech")
    table.write_text(re.sub(r'"text": "\w+"', '"text": "ab"', table.read_text()))
    command, program = (code for _, _, code in blocks_in(tokens_in("docs/cookbook.md")) if "data/speech" in code)
    subprocess.run(["bash", "-c", command], check=True)
    exec(program, names := {})
    assert names["text_lengths"].tolist() == [2] * 48


@slow
def test_the_robot_recipe_gives_windows_of_images_and_actions(scratch):
    write_episodes(scratch / "robot")
    command, program = (code for _, _, code in blocks_in(tokens_in("docs/cookbook.md")) if "data/robot" in code)
    subprocess.run(["bash", "-c", command], check=True)
    exec(program, names := {})
    assert names["images"].shape[1:] == (2, 3, 96, 96)
    assert len(names["targets"]) == names["batch"]["action_valid"].sum() > 0
