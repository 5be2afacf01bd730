"""The Dataset, which joins a source, its order and its transforms into one rank's batches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset, get_worker_info

from streamshard import frameworks
from streamshard.arguments import one_of, switch, whole_number
from streamshard.batching import packed
from streamshard.batching.options import BatchOptions, Padding, check_batching, check_collate
from streamshard.decode.arguments import as_delivered, check_decoders
from streamshard.decode.decoder import Decoder
from streamshard.decode.stage import Decoding
from streamshard.errors import SettingsError
from streamshard.loading.advice import warn_about_settings
from streamshard.loading.epoch_planner import EpochPlanner
from streamshard.loading.order_arguments import check_order
from streamshard.loading.planner import Planner
from streamshard.loading.recipe_planner import RecipePlanner
from streamshard.loading.skipping import Reported, SampleRunner, Skips
from streamshard.loading.stream import Tally
from streamshard.order.cursor import Position
from streamshard.readers.job import Job
from streamshard.source import source as sources
from streamshard.source.recipe import Recipe
from streamshard.storage.store import Url
from streamshard.training.batch_maker import BatchMaker, Transform, Transforms, as_chain
from streamshard.training.positions import Positions
from streamshard.training.ranks import cores_of_rank, find_rank, group_place, place_in_mesh, refuse_stale_rank
from streamshard.training.shared_start import Stage
from streamshard.training.stock_passes import Pass
from streamshard.transforms import CausalLM

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Dataset(IterableDataset[Any]):
    """One rank's batches of a source, in an order that depends only on the data, the settings and the epoch.

    Iterate it through `Loader`, or through `DataLoader(dataset, batch_size=None)`. docs/api.md has the arguments.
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
        pad: float | Mapping[str, float] = 0,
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
        if mesh is not None:
            if (rank, world_size) != (None, None):
                raise SettingsError("mesh decides the rank and the world size. Leave out rank= and world_size=.")
            rank, world_size = place_in_mesh(mesh)
        # A spawned worker has no process group, so the rank is settled here.
        self.rank, self.world_size = find_rank(rank, world_size)
        self.rank_was_found = world_size is None or (rank is None and world_size != 1)
        self.peers_are_known = mesh is not None  # Whether a mesh or a framework has said who shares its batches.
        self._senders_place: tuple[int, int] | None = None
        self.recipe = source if isinstance(source, Recipe) else None
        source = source.source if isinstance(source, Recipe) else source
        if not isinstance(source, sources.Source):
            source = sources.open(source, storage_options=storage_options)
        elif storage_options is not None:
            raise SettingsError("This Source is already open. Give storage_options to streamshard.open.")
        arguments: dict[str, Any] = {
            "world_size": self.world_size,
            "virtual_ranks": virtual_ranks,
            "batch_size": batch_size,
            "max_tokens": max_tokens,
            "pack": pack,
            "pack_whole": pack_whole,
            "bucket": bucket,
            "shuffle": shuffle,
            "seed": seed,
            "buffer_size": buffer_size,
            "tail": tail,
            "order": order,
            "step_lengths": step_lengths,
            "group_by": group_by,
            "pad_to_multiple_of": pad_to_multiple_of,
        }
        first = arguments | (self.recipe.phases[0].batching if self.recipe else {})
        batched = first["batch_size"] is not None or first["max_tokens"] is not None
        # Single samples that were not split on purpose are for a framework to batch and split.
        self._left_whole = world_size == 1 and mesh is None and not batched
        self.source = source
        if collate is not None:
            packs = pack or any(phase.pack for phase in (self.recipe.phases if self.recipe else ()))
            check_collate(collate, batched, {"pack": packs, "pad": pad, "pad_to_multiple_of": pad_to_multiple_of})
        skipping = one_of(on_corrupt, "on_corrupt", ("stop", "skip")) == "skip"
        sample_transforms = as_chain(sample_transform, "sample_transform")
        decoders = check_decoders(decode, source.fields, group_by, bool(sample_transforms))
        multiple = (
            1 if pad_to_multiple_of is None else whole_number(pad_to_multiple_of, "pad_to_multiple_of", most=2**20)
        )
        if decoders and self.recipe:
            self.recipe = self.recipe.with_views(lambda one: as_delivered(one, decoders, multiple))
            source = self.recipe.source
        elif decoders and (max_tokens is not None or switch(bucket, "bucket")):
            source = as_delivered(source, decoders, multiple)
        read = source.skipping_damage() if skipping else source
        ids = ("_id", "_source")[: switch(with_ids, "with_ids") * (1 + source.is_mix)]
        self.with_ids = bool(ids)
        spares = read if one_of(on_error, "on_error", ("stop", "skip")) == "skip" else None
        names = self.recipe.names if self.recipe else source.view.names
        decoding = None
        if decoders:
            skips = spares is not None
            decoding = Decoding(decoders, group_by, Padding(pad), multiple, names, ids, skips, cores_of_rank())
        self.maker = BatchMaker(
            sample_transforms,
            as_chain(transform, "transform"),
            batched=batched,
            bfloat16=tuple(field.name for field in source.fields if field.bfloat16 and field.dtype),
            stored={field.name: field.dtype is not None for field in source.fields},
            skips_damage=skipping,
            runner=SampleRunner(names, ids, spares),
            collate=collate,
            decoding=decoding,
        )
        self._order_arguments = arguments
        self.planner = self._new_planner(read, self.world_size)
        carried = ("_id", "_source") if self.maker.takes_samples or decoding else ids  # An error names its sample.
        self._options = BatchOptions(Padding(pad), carried, self.planner.packing, multiple)
        marks = [*ids, "_filler", *(packed.added_keys(self.planner.packing) if self.planner.packing else ())]
        fields = [field for field in source.fields if collate is None or field.name in marks]
        check_batching(fields, self._options.pad, marks, bool(self.maker.sample_transforms))
        if decoding and self.planner.packing and collate is None:
            raise SettingsError("decode cannot lay its arrays into packed rows. Use max_tokens= in place of pack=.")
        for each in self.maker.transforms:
            if self.planner.packing and isinstance(each, CausalLM):
                each.check_packing()
        warn_about_settings(self.planner)
        self.positions = Positions(self.planner, self.rank)

    def _new_planner(self, read: sources.Source, world_size: int) -> Planner:
        arguments: dict[str, Any] = self._order_arguments | {"world_size": world_size}
        if self.recipe:
            return RecipePlanner(self.recipe, read, arguments)
        return EpochPlanner(read, *check_order(read, **arguments))

    def placed(self, rank: int, world_size: int) -> Dataset:
        """Gives this Dataset and its Loaders the data-parallel place that a framework knows, and keeps their positions.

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
        self.rank_was_found, self.peers_are_known = False, True
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_senders_place": group_place() or self._senders_place}

    def __len__(self) -> int:
        """The steps in the whole epoch, wherever it is resumed."""
        return self.positions.shown.length()

    @property
    def epoch(self) -> int:
        return self.position().epoch

    def position(self) -> Position:
        """Where the pass that moved last stands, whether it is this Dataset's own or a Loader's."""
        return self.positions.shown.position

    def check_use(self) -> None:
        """Raises if ranks would overlap, or a framework would split this rank's share again."""
        if not self._left_whole:
            frameworks.refuse_second_split()
        if self.rank_was_found:
            place = group_place() or (self._senders_place if get_worker_info() else None)
            refuse_stale_rank((self.rank, self.world_size), place)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. With the epoch of a state just loaded, its position is kept."""
        self.check_use()  # A framework calls this on every rank, though it may read on only one.
        self.positions.set_epoch(epoch)

    def seek(self, step: int) -> None:
        """Makes the next pass start at this step of the epoch."""
        self.positions.seek(step)

    def ids(self, step: int, rank: int | None = None, with_source: bool = False) -> list[Any]:
        """The `_id`s of one batch of the current epoch, from the index alone.

        `with_source` gives pairs of source and id. A source is its name where it has one, and otherwise its `_source`.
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
        """The steps and ranks at which the current epoch, or the recipe since its last edit, delivers a sample."""
        part = self.planner.part_of(source)
        sample = whole_number(id, "id", 0, self.source.view.parts[part].manifest.samples - 1)
        return self.planner.steps_of(self.position(), part, sample)

    def save_plan(self) -> list[str]:
        """Stores beside the data what this view and these settings need, and returns the files' URLs.

        A later start, on any number of ranks, then skips the pass over every sample. One process is enough to call it.
        """
        return self.planner.save_plan()

    def state_dict(self, step: int | None = None) -> dict[str, str]:
        """The state after `step` batches of the current epoch, or after those that this process has yielded."""
        return self.positions.state_dict(step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass start where the state was taken."""
        self.positions.load_state_dict(state)

    def transform_arguments(self) -> dict[str, Any]:
        """The arguments with which another Dataset pads and transforms its samples as this one does."""
        maker, pad, multiple = self.maker, self._options.pad.values, self._options.multiple
        rare: dict[str, Any] = {"pad_to_multiple_of": multiple} if multiple > 1 else {}
        rare |= {} if maker.collate is None else {"collate": maker.collate}
        rare |= {} if maker.decoding is None else {"decode": maker.decoding.decoders}
        rare |= {} if maker.runner.spares is None else {"on_error": "skip"}
        return {"sample_transform": maker.sample_transforms, "transform": maker.transforms, "pad": pad, **rare}

    def in_stored_order(self, **arguments: Any) -> Dataset:
        """An unshuffled Dataset of the same samples, as for evaluation. It takes over no other argument."""
        source = self.source.skipping_damage() if self.maker.skips_damage else self.source
        return Dataset(source, shuffle=False, **arguments)

    def job(self, maker: BatchMaker) -> Job:
        """What must be read for this rank's batches, so that the `maker` can finish each of its items."""
        gives: Any = "steps" if maker.takes_samples else "batches" if maker.batched else "samples"
        files = tuple(maker.decoding.decoders) if maker.decoding else ()
        return Job(
            self.planner,
            self.rank,
            self._options,
            gives,
            maker.readers_transforms,
            maker.stored,
            maker.readers_decoding,
            files,
        )

    def new_skips(self) -> Skips:
        """What a loop passes each `Reported` of `batches` through."""
        return Skips(len(self.source) // self.world_size)

    def __iter__(self) -> Iterator[Any]:
        self.positions.moving(self.positions.own)
        return self._pass(self.positions.passes.choose(), frameworks.misuse_of_dataset(self.maker.batched))

    def _pass(self, chosen: Pass, misuse: str | None) -> Iterator[Any]:
        self.check_use()
        if misuse:
            raise SettingsError(misuse)
        progress, passes = self.positions.own, self.positions.passes
        passes.begin(chosen)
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
                    passes.note(chosen, Stage.ENDED)
                yield batch
        passes.note(chosen, Stage.EXHAUSTED)
