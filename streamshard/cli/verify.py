"""`streamshard verify`."""

from __future__ import annotations

from typing import Any

import click

from streamshard.cli import options
from streamshard.cli.terminal import counted, echo, plain_bar


@click.command()
@click.argument("url")
@options.inputs
@options.storage
def verify(url: str, inputs: str | None, storage_options: dict[str, Any] | None) -> None:
    """Check every byte of a dataset, and name what is damaged."""
    from streamshard.inspection.verify import find_damage, lost_samples
    from streamshard.source import source

    (stored,) = source.open(url, storage_options=storage_options, inputs=inputs).view.parts
    store = stored.store
    contents = stored.manifest
    damages = []
    with plain_bar("Checking", contents.stored_bytes, redirect_stdout=False) as advance:
        for damage in find_damage(store, contents, advance):
            echo(str(damage))
            damages.append(damage)
    if changed := {damage.shard for damage in damages if damage.is_input}:
        raise click.ClickException(
            f"{counted(len(changed), 'input file')} changed or went missing, and {lost_samples(damages):,} of "
            f"{contents.samples:,} samples cannot be read. Restore them, name their folder with --inputs, or "
            "convert again."
        )
    if damages:
        shards = {damage.shard for damage in damages}
        raise click.ClickException(
            f"{len(shards):,} of {len(contents.files):,} shards are damaged, in blocks that hold "
            f"{lost_samples(damages):,} of {contents.samples:,} samples. "
            "Restore those shards from a copy, or convert again."
        )
    echo(f"{store.url} is whole: {counted(contents.samples, 'sample')} in {counted(len(contents.shards), 'shard')}.")
