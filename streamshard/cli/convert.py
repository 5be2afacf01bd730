"""`streamshard convert`."""

from __future__ import annotations

import time
from typing import Any

import click

from streamshard.cli import options

_LOG_SECONDS = 10


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("-o", "--output", "url", metavar="URL", required=True, help="The folder or prefix of the new dataset.")
@click.option(
    "--format", metavar="NAME", help="The inputs' format, such as jsonl or text. Default: by name or content."
)
@click.option("--text", metavar="FIELD", help="The field to tokenize. Default: text.")
@click.option("--tokenizer", metavar="bytes|NAME|FILE", help="Add `tokens`, with a Hub model or a tokenizer.json.")
@click.option("--eos", is_flag=True, help="Append the end token to each sample.")
@click.option("--eos-token", metavar="TOKEN", help="The end token, where the tokenizer does not say. Implies --eos.")
@click.option("--special-tokens", is_flag=True, help="Apply the tokenizer's template, such as [CLS] ... [SEP].")
@click.option("--keep", metavar="FIELD", multiple=True, help="Store only this field. Repeatable.")
@click.option("--drop", metavar="FIELD", multiple=True, help="Leave this field out. Repeatable.")
@click.option("--length", metavar="FIELD", help="The field that gives a sample's length.")
@click.option("--length-scale", metavar="N", type=float, help="Multiply a float length by this, and round up.")
@click.option("--index", metavar="FIELD", multiple=True, help="Copy this small field to the index. Repeatable.")
@click.option("--overwrite", is_flag=True, help="Replace the dataset at URL, if there is one.")
@options.storage_options
def convert(inputs: tuple[str, ...], url: str, **settings: Any) -> None:
    """Convert files, folders, globs or URLs to a dataset, in input order."""
    from rich import progress
    from rich.console import Console
    from rich.filesize import decimal

    from streamshard.reading import source
    from streamshard.writing import convert as converting

    console = Console(stderr=True)
    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TextColumn("{task.fields[samples]:,} samples"),
        progress.TimeRemainingColumn(),
    )
    started = logged = time.monotonic()
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None, samples=0)

        def show(state: converting.Conversion) -> None:
            nonlocal logged
            bar.update(task, total=state.input_bytes, completed=state.bytes_read, samples=state.samples)
            # A bar cannot be redrawn in a log file, which gets a line now and then.
            if not console.is_terminal and time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                read = f"{decimal(state.bytes_read)} of {decimal(state.input_bytes)}"
                click.echo(f"{read}, {state.samples:,} samples", err=True)

        done = converting.convert(inputs, url, progress=show, **settings)
    if not done.samples:
        click.echo("Warning: the inputs hold no samples, so the dataset is empty.", err=True)
    manifest = source.open(url, storage_options=settings["storage_options"]).manifest
    click.echo(
        f"Wrote {done.samples:,} sample{'' if done.samples == 1 else 's'} to {url}: {decimal(manifest.stored_bytes)} "
        f"from {decimal(done.input_bytes)}, in {time.monotonic() - started:.1f} s."
    )
