"""The Dataset, which joins a source, its order and its transforms into one rank's batches."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset, get_worker_info

from streamshard import frameworks
from streamshard.arguments import one_of, switch, whole_number
from streamshard.batching.options import Padding
from streamshard.decode.arguments import check_decoders
from streamshard.decode.decoder import Decoder
from streamshard.errors import SettingsError
from streamshard.loading.epoch_planner import EpochPlanner
from streamshard.loading.order_arguments import OrderArguments
from streamshard.loading.planner import Planner
from streamshard.loading.recipe_planner import RecipePlanner
from streamshard.loading.skipping import Reported, Skips
from streamshard.loading.stream import Tally
from streamshard.order.cursor import Position
from streamshard.readers.job import Job
from streamshard.source import source as sources
from streamshard.source.recipe import Recipe
from streamshard.storage.store import Url
from streamshard.training.batch_arguments import BatchArguments
from streamshard.training.batch_maker import BatchMaker, Transform, Transforms, as_chain
from streamshard.training.positions import Positions
from streamshard.training.ranks import find_rank, group_place, refuse_stale_rank
from streamshard.training.shared_start import Stage
from streamshard.training.stock_iterations import Iteration

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Dataset(IterableDataset[Any]):
    """One rank's batches of a source, in an order that depends only on the data, the settings and the epoch.

    Iterate it through `Loader`, or through `DataLoader(dataset, batch_size=None)`.

    Args:
        source: The URL of a dataset, a Source or a Recipe. A recipe's whole run counts as one epoch.
        batch_size: The samples in a rank's batch, or a list with a size for each rank. Without it or `max_tokens`, a
            step is one sample, or one batch of a `sampled` view that has batches.
        max_tokens: A budget for a batch's rows times its longest row, or a dict with one for each of several lengths.
            It implies `bucket`.
        pack: With `batch_size`, the tokens in each row. A row then holds several samples.
        pack_whole: Whether no sample that fits in a row is cut. By default, true for chats and stored labels.
        bucket: Whether samples of like length are batched together.
        group_by: An index field, or "_source", of which each batch holds one value. `batch_size` is then the most.
        step_lengths: Whether the ranks of a step hold "mixed" or "alike" lengths. By default they are mixed under
            `max_tokens`, and alike with `bucket` alone.
        shuffle: Whether each epoch has a random order, and not the stored one.
        seed: Decides the order, and the random draws of transforms and decoders.
        order: Pins the version of the order, 1 or 2. By default it is a loaded cursor's, or else the newest.
        buffer_size: The memory for shuffling, in bytes or as text such as "256MiB". By default it is 256 MiB, and up
            to 2 GiB for large samples.
        tail: How an epoch ends. "even" gives every sample once in equal steps, "drop" gives only full batches, and
            "uneven" lets the ranks differ by a step.
        pad: The padding value, or a dict by field. Unless the dict names them, labels get -100 and masks 0. None
            in the dict makes a field jagged: its samples lie end to end, and `<name>_offsets` says where.
        pad_to_multiple_of: What padded axes round up to. A budget counts that padding.
        sample_transform: A function, or a list of them, to run on each sample before batching.
        decode: A decoder for each field of encoded files, such as `{"data": ss.decode.Image(224)}`.
        collate: Your own function from a list of samples to a batch, in place of padding and stacking. Under
            `pack` it gets a list of rows, each a list of whole samples, and the length may be a stored number.
        transform: A function, or a list of them, to run on each batch, such as `ss.transforms.causal_lm()`.
        rank: This process's data-parallel rank. By default it is the process group's, else the launcher's, else 0.
        world_size: The number of such ranks, which by default is found in the same way.
        mesh: A `DeviceMesh`, from which the rank and the world size follow.
        virtual_ranks: Plans for this many ranks, so that any world size that divides it gets the same batches.
        with_ids: Whether batches have `_id`, each sample's position in its stored dataset, and in a mix `_source`.
        on_corrupt: Whether a damaged block should "stop" the run, or is one to "skip".
        on_error: The same for a sample whose `sample_transform` raises or returns None, or that cannot be decoded.
        storage_options: If `source` is a URL, the options of its file system, such as credentials.

    Example:
        dataset = ss.Dataset(url, batch_size=8, pack=2048, transform=ss.transforms.causal_lm())
        for batch in ss.Loader(dataset):
            loss = model(**batch).loss
    """

    def __init__(
        self,
        source: sources.Source | Recipe | Url,
        *,
        batch_size: int | Sequence[int] | None = None,
        max_tokens: int | Mapping[str, int] | None = None,
        pack: int | None = None,
        pack_whole: bool | None = None,
        bucket: bool = False,
        group_by: str | None = None,
        step_lengths: str | None = None,
        shuffle: bool = True,
        seed: int = 0,
        order: int | None = None,
        buffer_size: int | str | None = None,
        tail: str = "even",
        pad: float | Mapping[str, float | None] = 0,
        pad_to_multiple_of: int | None = None,
        sample_transform: Transforms = None,
        decode: Mapping[str, Decoder] | None = None,
        collate: Transform | None = None,
        transform: Transforms = None,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: DeviceMesh | None = None,
        virtual_ranks: int | None = None,
        with_ids: bool = False,
        on_corrupt: str = "stop",
        on_error: str = "stop",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        # A spawned worker has no process group, so the rank is settled here.
        self.rank, self.world_size = find_rank(rank, world_size, mesh)
        self.rank_was_found = mesh is None and (world_size is None or (rank is None and world_size != 1))
        self.peers_are_known = mesh is not None  # Whether a mesh or a framework has said who shares its batches.
        self._senders_place: tuple[int, int] | None = None

        self.source, recipe = _open(source, storage_options)
        self._order_arguments = OrderArguments(
            virtual_ranks=virtual_ranks,
            batch_size=batch_size,
            max_tokens=max_tokens,
            pack=pack,
            pack_whole=pack_whole,
            bucket=bucket,
            group_by=group_by,
            step_lengths=step_lengths,
            pad_to_multiple_of=pad_to_multiple_of,
            shuffle=shuffle,
            seed=seed,
            order=order,
            buffer_size=buffer_size,
            tail=tail,
            own_batches=self.source.view.has_batches,
        )
        sample_transforms = as_chain(sample_transform, "sample_transform")
        self.batch_arguments = BatchArguments(
            pad=Padding(pad),
            sample_transforms=sample_transforms,
            decoders=check_decoders(decode, self.source.fields, group_by, open_ended=bool(sample_transforms)),
            collate=collate,
            transforms=as_chain(transform, "transform"),
            with_ids=switch(with_ids, "with_ids"),
            skips_damage=one_of(on_corrupt, "on_corrupt", ("stop", "skip")) == "skip",
            skips_errors=one_of(on_error, "on_error", ("stop", "skip")) == "skip",
        )

        self._order_arguments = self.batch_arguments.with_whole_rows(self._order_arguments, recipe)
        read, self.recipe = self.batch_arguments.as_read(self.source, recipe, self._order_arguments)
        self.maker = self.batch_arguments.maker(read, self.recipe, self._order_arguments)
        self.planner = self._new_planner(read, self.world_size)
        if self._order_arguments.collated_rows:
            self.planner.epoch(self.planner.start())  # This refuses a sample that no row can hold.
        self.options = self.batch_arguments.options(read, self.planner.packing, self._order_arguments.multiple)
        self.positions = Positions(self.planner, self.rank)
        # Single samples that were not split on purpose are for a framework to batch and split.
        self._left_whole = world_size == 1 and not self.maker.batched
        for message in self.planner.advice():
            warnings.warn(message, stacklevel=2)

    def _new_planner(self, source: sources.Source, world_size: int) -> Planner:
        """The planner of the recipe, or else of the source's epochs, for this many ranks."""
        arguments = replace(self._order_arguments, world_size=world_size)
        if self.recipe:
            return RecipePlanner(self.recipe, source, arguments)
        return EpochPlanner(source, *arguments.resolve(source), collated_rows=arguments.collated_rows)

    def placed(self, rank: int, world_size: int) -> Dataset:
        """Sets the rank and world size that a framework gives, keeps all positions, and returns this Dataset.

        A place that the user gave is never overruled: it must be the same.
        """
        if (rank, world_size) != (self.rank, self.world_size):
            if not self.rank_was_found:
                raise SettingsError(
                    f"This Dataset was given rank {self.rank} of {self.world_size}, but the framework trains this "
                    f"process as data-parallel rank {rank} of {world_size}. Leave out rank=, world_size= and mesh=."
                )
            self.planner = self._new_planner(self.planner.source, world_size)
            self.rank, self.world_size = rank, world_size
            self.positions.place(self.planner, rank)
        self.rank_was_found = False
        self.peers_are_known = True
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_senders_place": group_place() or self._senders_place}

    def __len__(self) -> int:
        """The steps in the whole epoch, wherever it is resumed."""
        return self.positions.shown.length()

    @property
    def epoch(self) -> int:
        """The current epoch, from 0."""
        return self.position().epoch

    def position(self) -> Position:
        """Where the iteration that moved last stands, whether it is this Dataset's own or a Loader's."""
        return self.positions.shown.position

    def check_use(self) -> None:
        """Raises if ranks would overlap, or a framework would split this rank's share again."""
        if not self._left_whole and (hook := frameworks.find_hook("on_dataset_use")):
            hook()
        if self.rank_was_found:
            place = group_place() or (self._senders_place if get_worker_info() else None)
            refuse_stale_rank((self.rank, self.world_size), place)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next iteration. With the epoch of a state just loaded, its position is kept.

        Args:
            epoch: The epoch, from 0. Without this call, the iteration after a finished one is the next epoch.

        Example:
            dataset.set_epoch(2)
        """
        self.check_use()  # A framework calls this on every rank, though it may read on only one.
        self.positions.set_epoch(epoch)

    def seek(self, step: int) -> None:
        """Makes the next iteration start at this step of the epoch. No earlier batch is read.

        Args:
            step: The number of batches to skip, up to `len(dataset)`.

        Example:
            dataset.seek(1000)
        """
        self.positions.seek(step)

    def ids(self, step: int, rank: int | None = None, with_source: bool = False) -> list[Any]:
        """The `_id`s of one batch of the current epoch, from the index alone.

        Args:
            step: The batch's step, from 0.
            rank: The batch's rank. By default it is this Dataset's.
            with_source: Whether to give pairs of source and id. A source is its name, or without one its `_source`.

        Example:
            suspects = dataset.ids(4312, rank=3)
        """
        rank = self.rank if rank is None else whole_number(rank, "rank", 0)
        parts, ids = self.planner.ids(self.position(), whole_number(step, "step", 0), rank)
        if not switch(with_source, "with_source"):
            return ids
        names = self.source.view.names
        return [
            (names[part] if names.count(names[part]) == 1 and names[part] else part, one)
            for part, one in zip(parts, ids, strict=True)
        ]

    def steps_of(self, id: int, source: str | int | None = None) -> list[tuple[int, int]]:
        """The steps and ranks at which the current epoch, or the recipe since its last edit, delivers a sample.

        Args:
            id: The sample's `_id`.
            source: In a mix or a recipe, the name or the `_source` of the dataset that has the sample.

        Example:
            step, rank = dataset.steps_of(17)[0]
        """
        part = self.planner.part_of(source)
        sample = whole_number(id, "id", 0, self.source.view.parts[part].manifest.samples - 1)
        return self.planner.steps_of(self.position(), part, sample)

    def save_plan(self) -> list[str]:
        """Stores beside the data what this view and these settings need, and returns the files' URLs.

        A later start, on any number of ranks, then need not look at every sample. One process is enough to call it.

        Example:
            ss.Dataset(url, max_tokens=16_384).save_plan()
        """
        return self.planner.save_plan()

    def state_dict(self, step: int | None = None) -> dict[str, str]:
        """The position as `{"cursor": "<text>"}`, which is equal on all ranks.

        Args:
            step: The batches taken in the current epoch. By default they are those that this process has yielded, so
                give it if a stock DataLoader's workers read.

        Example:
            state = dataset.state_dict(step=500)
        """
        return self.positions.state_dict(step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration start where the state was taken.

        Args:
            state: What `state_dict` returned. The world size and the batch size may have changed since.

        Example:
            dataset.load_state_dict(state)
        """
        self.positions.load_state_dict(state)

    def job(self, maker: BatchMaker) -> Job:
        """What must be read for this rank's batches, so that the `maker` can finish each of its items."""
        gives: Any = "batches" if maker.batched else "samples"
        if maker.takes_samples:
            gives = "steps"
        files = tuple(maker.decoding.decoders) if maker.decoding else ()
        return Job(
            self.planner,
            self.rank,
            self.options,
            gives,
            maker.readers_transforms,
            maker.stored,
            maker.readers_decoding,
            files,
        )

    def new_skips(self) -> Skips:
        """A new count of skipped samples, which stops a loop that loses most of them."""
        return Skips(len(self.source) // self.world_size)

    def __iter__(self) -> Iterator[Any]:
        self.positions.moving(self.positions.own)
        return self._iterate(self.positions.iterations.choose(), frameworks.misuse_of_dataset(self.maker.batched))

    def _iterate(self, chosen: Iteration, misuse: str | None) -> Iterator[Any]:
        """Yields this process's steps of an iteration without a Loader, read on threads."""
        self.check_use()
        if misuse:
            raise SettingsError(misuse)
        progress = self.positions.own
        iterations = self.positions.iterations
        iterations.begin(chosen)
        start, stride = chosen.start, chosen.stride
        length = progress.begin(start)
        maker = replace(self.maker, decodes_in="maker")
        with contextlib.closing(self.job(maker).stream(start, stride, Tally())) as stream:
            batches = maker.finish(stream, self.planner.seeds(start, self.rank, stride))
            skips = self.new_skips()
            for step, made in zip(range(start.step + stride, length + stride, stride), batches, strict=True):
                batch = skips.receive(made) if type(made) is Reported else made
                progress.advance(start, min(step, length), length)
                if step >= length:  # Some loops never ask for the batch after the last.
                    iterations.note(chosen, Stage.ENDED)
                yield batch
        iterations.note(chosen, Stage.EXHAUSTED)


def _open(
    given: sources.Source | Recipe | Url, storage_options: Mapping[str, Any] | None
) -> tuple[sources.Source, Recipe | None]:
    """The Source that a Dataset reads, and the recipe if it was given one."""
    if not isinstance(given, sources.Source | Recipe):
        return sources.open(given, storage_options=storage_options), None
    if storage_options is not None:
        raise SettingsError("This Source is already open. Give storage_options to streamshard.open.")
    return (given.source, given) if isinstance(given, Recipe) else (given, None)
