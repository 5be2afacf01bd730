"""The arguments of a Dataset that decide what becomes of a step's samples, and the checks that they need."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import pyarrow as pa

from streamshard.arguments import switch
from streamshard.batching import packed
from streamshard.batching.jagged import check_jagged, not_arrays
from streamshard.batching.keys import ID_KEYS
from streamshard.batching.options import BatchOptions, Packing, Padding, check_batching, check_offsets_are_free
from streamshard.decode.arguments import as_delivered
from streamshard.decode.decoder import Decoder
from streamshard.decode.stage import Decoding
from streamshard.errors import SettingsError
from streamshard.loading.order_arguments import OrderArguments
from streamshard.loading.skipping import SampleRunner
from streamshard.source.recipe import Recipe
from streamshard.source.source import Source
from streamshard.training.batch_maker import BatchMaker, Transform
from streamshard.training.ranks import cores_of_rank
from streamshard.transforms import READY_MADE, CausalLM, ModelInputs
from streamshard.transforms.causal import VisionLM
from streamshard.transforms.tokens import check_padded


@dataclass(frozen=True, kw_only=True)
class BatchArguments:
    """`Dataset` says what each means. `skips_damage` is its `on_corrupt`, and `skips_errors` its `on_error`."""

    pad: Padding
    sample_transforms: tuple[Transform, ...]
    decoders: Mapping[str, Decoder]
    collate: Transform | None
    transforms: tuple[Transform, ...]
    with_ids: bool
    skips_damage: bool
    skips_errors: bool

    def with_whole_rows(self, order: OrderArguments, recipe: Recipe | None) -> OrderArguments:
        """The arguments of the order, which cut no sample if `collate` is to get packed rows."""
        if self.collate is None or not _packs(order, recipe):
            return order
        if order.pack_whole is not None and not switch(order.pack_whole, "pack_whole"):
            raise SettingsError("Under pack, collate gets whole samples, so none can be cut. Leave pack_whole out.")
        return replace(order, pack_whole=True, collated_rows=True)

    def as_read(self, source: Source, recipe: Recipe | None, order: OrderArguments) -> tuple[Source, Recipe | None]:
        """The source and the recipe to plan on. They have the lengths that decoding delivers, and may skip damage."""
        if self.decoders and recipe:
            recipe = recipe.with_views(lambda one: as_delivered(one, self.decoders, order.multiple))
            source = recipe.source
        elif self.decoders and (order.bucketed or order.collated_rows):
            source = as_delivered(source, self.decoders, order.multiple)
        return source.skipping_damage() if self.skips_damage else source, recipe

    def maker(self, source: Source, recipe: Recipe | None, order: OrderArguments) -> BatchMaker:
        """What turns the steps of this source into the loop's batches."""
        batched = (order.in_phase(recipe.phases[0]) if recipe else order).batched
        if self.collate is not None:
            self._check_collate(order, batched)
        self._check_processor(source)
        if self.pad.jagged:
            self._check_jagged(source, batched, _packs(order, recipe))
        names = recipe.names if recipe else source.view.names
        ids = self._id_keys(source)
        decoding = None
        if self.decoders:
            decoding = Decoding(
                decoders=self.decoders,
                group_by=order.group_by,
                pad=self.pad,
                multiple=order.multiple,
                names=names,
                ids=ids,
                skips=self.skips_errors,
                threads=cores_of_rank(),
            )
        return BatchMaker(
            self.sample_transforms,
            self.transforms,
            batched=batched,
            bfloat16=tuple(field.name for field in source.fields if field.bfloat16 and field.dtype),
            stored={field.name: field.dtype is not None for field in source.fields},
            skips_damage=self.skips_damage,
            runner=SampleRunner(names, ids, spares=source if self.skips_errors else None),
            collate=self.collate,
            decoding=decoding,
        )

    def options(self, source: Source, packing: Packing | None, multiple: int) -> BatchOptions:
        """How a reader lays out the samples of this source. Raises if their batches cannot be made."""
        ids = self._id_keys(source)
        marks = [*ids, "_filler", *(packed.added_keys(packing) if packing and packing.names else ())]
        fields = [field for field in source.fields if self.collate is None or field.name in marks]
        check_batching(fields, self.pad, marks, open_ended=bool(self.sample_transforms))
        if packing and packing.names:
            self._check_packing()
        if self.sample_transforms or self.collate is not None or self.decoders:
            ids = ID_KEYS  # An error in any of these names its sample.
        decoded = [name for name in self.pad.jagged if name in self.decoders]  # These are jagged only once decoded.
        return BatchOptions(self.pad.without(decoded), ids, packing, multiple)

    def _id_keys(self, source: Source) -> tuple[str, ...]:
        """The keys by which the loop's batches say which samples they hold."""
        if not self.with_ids:
            return ()
        return ID_KEYS if source.is_mix else ("_id",)

    def _check_collate(self, order: OrderArguments, batched: bool) -> None:
        """Raises unless `collate` is a function, gets batches, and comes without arguments for padding."""
        if not callable(self.collate):
            raise SettingsError(f"collate must be a function of a list of samples, not {self.collate!r:.80}.")
        if not batched:
            raise SettingsError("collate gets the samples of a batch, so it needs batch_size= or max_tokens=.")
        for name, value in {"pad": self.pad.values, "pad_to_multiple_of": order.pad_to_multiple_of}.items():
            if value:
                raise SettingsError(
                    f"collate replaces the Dataset's own batching, of which {name} is a part. Leave {name} out and do "
                    "that work in the collator, or leave collate out and change the finished batch in transform=."
                )

    def _check_processor(self, source: Source) -> None:
        """Raises if `causal_lm` has another image processor than the one that converted the data."""
        processors = [transform.processor for transform in self.transforms if isinstance(transform, VisionLM)]
        for processor, part in itertools.product(processors, source.view.parts):
            if part.manifest.processor not in ("", processor.digest):
                raise SettingsError(
                    f"This {processor.name} gives images other tokens than those in {part.store.url}. Pass causal_lm "
                    "the processor that converted the data, with the same settings, or convert the data again."
                )

    def _check_jagged(self, source: Source, batched: bool, packs: bool) -> None:
        """Raises unless the fields that `pad` makes jagged can be so, given the batching and the transforms."""
        pad = self.pad
        asked = f'pad={{"{pad.jagged[0]}": None}}'
        if not batched:
            raise SettingsError(f"{asked} joins the samples of a batch, so it needs batch_size= or max_tokens=.")
        if packs:
            raise SettingsError(
                f"{asked} does not go with pack, which fills rows of one width. Use max_tokens= in place of pack=."
            )
        for transform in itertools.takewhile(lambda one: type(one) in READY_MADE, self.transforms):
            if isinstance(transform, ModelInputs):
                check_padded(pad.jagged, [one for one in vars(transform).values() if isinstance(one, str)])
        if self.sample_transforms:  # They may change any field.
            return
        check_offsets_are_free(pad, [field.name for field in source.fields])
        for field in (field for field in source.fields if field.name in pad.jagged):
            if field.name not in self.decoders:
                check_jagged(field)
            elif self.decoders[field.name].takes_lists and not pa.types.is_list(field.type):
                raise not_arrays(field.name)

    def _check_packing(self) -> None:
        """Raises if the decoders, or the model that `causal_lm` was given, cannot take packed rows."""
        if self.decoders:
            raise SettingsError(
                "decode cannot lay its arrays into packed rows. Pass collate= to lay them out, or use max_tokens=."
            )
        for transform in self.transforms:
            if isinstance(transform, CausalLM):
                transform.check_packing()


def _packs(order: OrderArguments, recipe: Recipe | None) -> bool:
    """Whether the Dataset, or any phase of its recipe, asks for packed rows."""
    return order.pack is not None or (recipe is not None and any(phase.pack for phase in recipe.phases))
