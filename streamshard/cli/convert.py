"""`streamshard convert`."""

from __future__ import annotations

import shlex
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click
from rich.filesize import decimal

from streamshard.cli import options
from streamshard.cli.terminal import counted, echo, logged_bar

if TYPE_CHECKING:
    from streamshard.converting.arguments import ConvertArguments
    from streamshard.source.stored_dataset import StoredDataset
    from streamshard.writing.conversion import Conversion


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("-o", "--output", "url", metavar="URL", required=True, help="The folder or prefix of the new dataset.")
@options.reading
@click.option("--text", metavar="FIELD", multiple=True, help="A field to tokenize. Default: text. Repeatable.")
@click.option("--chat", metavar="FIELD", multiple=True, help="A conversation to tokenize and mask. Repeatable.")
@click.option("--tools", metavar="FIELD", help="The field with a chat's tool definitions.")
@click.option("--prompt", metavar="FIELD", help="The field with the turns that go before each chat.")
@click.option("--system", metavar="FIELD", help="The field with each chat's system turn.")
@click.option("--chat-template", metavar="FILE", help="A Jinja template to use in place of the tokenizer's.")
@click.option("--tokenizer", metavar="bytes|NAME|FILE", help="Add `tokens`, with a Hub model or a tokenizer.json.")
@click.option("--processor", metavar="NAME|FOLDER", help="Tokenize a chat and its images as this model does.")
@click.option("--eos", is_flag=True, help="Append the end token to each sample.")
@click.option("--eos-token", metavar="TOKEN", help="The end token, where the tokenizer does not say. Implies --eos.")
@click.option(
    "--special-tokens/--no-special-tokens",
    default=None,
    help="Frame each text as the tokenizer does, such as [CLS] ... [SEP]. Default: on.",
)
@click.option(
    "--literal-specials/--no-literal-specials",
    default=None,
    help="Text that spells a special token stays text. Default: on.",
)
@click.option("--reference-tokenizer", is_flag=True, help="Always tokenize with tokenizers, never with fastokens.")
@click.option("--apart", metavar="FIELD", multiple=True, help="Store this field in separate files. Repeatable.")
@click.option("--in-place", is_flag=True, help="Leave the large fields in the input files, and write only an index.")
@click.option("--length", metavar="FIELD", multiple=True, help="A field that gives a sample's length. Repeatable.")
@click.option("--length-scale", metavar="N", type=float, help="Multiply a float length by this, and round up.")
@click.option("--index", metavar="FIELD", multiple=True, help="Copy this small field to the index. Repeatable.")
@click.option(
    "--file",
    metavar="FIELD",
    multiple=True,
    help="Store the files in this field, which has a path or a list of paths. Repeatable.",
)
@click.option("--root", metavar="URL", help="The folder that those paths start from, and may not leave.")
@click.option("--suffix", metavar="TEXT", help="What to add to each of those paths, such as .wav.")
@click.option(
    "--offset",
    metavar="FIELD",
    help="Where a row's clip starts in its recording, in seconds. With none, whole files are stored.",
)
@click.option("--duration", metavar="FIELD", help="How long a row's clip is, in seconds.")
@click.option("--classes-from", metavar="URL", help="Number the labels as this dataset does.")
@click.option(
    "--limit", metavar="N", type=click.IntRange(1), help="Convert only the first N records, for a first look."
)
@click.option(
    "--on-error", type=click.Choice(["stop", "skip"]), default="stop", help="Stop at a bad record, or save it aside."
)
@click.option("--max-skipped", metavar="SHARE", type=float, help="Stop if more than this share of the records is bad.")
@click.option("--append", is_flag=True, help="Add to the dataset at URL, if there is one.")
@click.option("--overwrite", is_flag=True, help="Replace the dataset at URL, if there is one.")
@options.storage
def convert(**flags: Any) -> None:
    """Convert files, folders, globs, URLs or other datasets to a dataset, in input order."""
    from rich import progress

    from streamshard.converting.arguments import ConvertArguments
    from streamshard.converting.convert import run_conversion
    from streamshard.inputs.in_place.interface import NotInPlace

    arguments = ConvertArguments.from_keywords(**flags)
    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TextColumn("{task.fields[samples]:,} samples"),
        progress.TimeRemainingColumn(),
    )
    started = time.monotonic()
    with logged_bar(*columns, samples=0) as update:

        def show(state: Conversion) -> None:
            line = f"{decimal(state.bytes_read)} of {decimal(state.input_bytes)}, {state.samples:,} samples"
            update(line, total=state.input_bytes, completed=state.bytes_read, samples=state.samples)

        try:
            done = run_conversion(replace(arguments, progress=show))
        except NotInPlace as error:
            raise NotInPlace(f"{error} That is: {_command_that_copies()}") from None
    _report(arguments, done, time.monotonic() - started)


def _report(arguments: ConvertArguments, done: Conversion, seconds: float) -> None:
    """Prints what a finished conversion wrote and skipped, and the Python lines that read the dataset."""
    from streamshard.inspection.decoding import learned_preview
    from streamshard.inspection.first_lines import reading_lines
    from streamshard.source import source
    from streamshard.storage.redaction import shown

    url = str(arguments.url)
    if not done.samples:
        echo("Warning: the inputs hold no samples, so the dataset is empty.", err=True)
    if done.tokenized_with:
        echo(f"Tokenized with {done.tokenized_with}.", err=True)
    if done.reused:
        echo(f"Kept {done.reused:,} samples from an earlier attempt.", err=True)
    opened = source.open(url, storage_options=arguments.storage_options)
    (stored,) = opened.view.parts
    manifest = stored.manifest
    wrote = f"{counted(done.samples, 'sample')} to {shown(url)}"
    if arguments.append:
        echo(f"Appended {wrote}, which now has {manifest.samples:,}, in {seconds:.1f} s.")
    else:
        echo(f"Wrote {wrote}: {decimal(manifest.stored_bytes)} from {decimal(done.input_bytes)}, in {seconds:.1f} s.")
    if arguments.in_place and done.samples:
        for line in _about_inputs(stored):
            echo(line)
    if limit := arguments.limit:
        echo(f"This is a first look at up to {counted(limit, 'record')}. For all, replace --limit with --overwrite.")
    if done.skipped:
        echo(f"Skipped {counted(done.skipped, 'bad record')}, saved with the reasons in {done.skipped_url}.")
    if arguments.chat and done.samples:
        first = manifest.samples - done.samples
        tokenizer = str(arguments.tokenizer or arguments.processor)
        for line in learned_preview(stored, first, tokenizer, arguments.storage_options):
            echo(line)
    if done.samples:
        needs_options = arguments.storage_options and (manifest.input_folders or not stored.store.local)
        echo(f"To read it{', give ss.open your storage_options too' if needs_options else ''}:")
        echo()
        processor = shown(str(arguments.processor)) if arguments.processor else None
        for line in reading_lines(opened, shown(url), processor):
            echo(line)


def _command_that_copies() -> str:
    """The running command without --in-place, and without its secrets."""
    from streamshard.storage.redaction import shown

    context = click.get_current_context()
    given = options.given(context.params)
    words = ["streamshard", "convert", *given["inputs"]]
    for option in context.command.params:
        if not isinstance(option, click.Option) or option.name not in given or option.name == "in_place":
            continue
        value = "..." if option.name == "storage_options" else given[option.name]
        if option.is_flag:
            words.append((option.opts if value else option.secondary_opts)[0])
        else:
            words += [word for one in (value if option.multiple else [value]) for word in (option.opts[0], str(one))]
    return shlex.join(map(shown, words))


def _about_inputs(stored: StoredDataset) -> list[str]:
    """The lines that say which fields were left in place, and in which folder."""
    from streamshard.storage import input_folders

    dataset = stored.store.location
    folder = input_folders.holding_all(dataset, stored.manifest.input_folders)
    lines = [f"Left {', '.join(stored.manifest.groups[0].fields)} in the files of {folder}. Keep those as they are."]
    if not input_folders.is_beside(dataset, folder):
        lines.append(f"As another user or on another machine, open it with inputs={str(folder)!r}.")
    return lines
