"""What tests of reading cannot do from outside: make small data count as large, watch memory, and play a GPU."""

import pickle
import weakref

from streamshard import frameworks
from streamshard.batching.spares import Spares
from streamshard.loading.stream import Tally
from streamshard.order.recipes.leftover import Leftover
from streamshard.order.selection import Selection
from streamshard.source.fetch import load
from streamshard.training import devices, distributed

# Each is a size past which the package works in parts, or estimates.
SIZES = {
    "bytes of a row group in an export": "streamshard.inspection.export._ROW_GROUP_BYTES",
    "bytes that a command reads at once": "streamshard.inspection.sample_reading._READ_BYTES",
    "requests that info makes": "streamshard.inspection.counting._MOST_REQUESTS",
    "samples that plan measures": "streamshard.inspection.preview.forecast.MEASURED_SAMPLES",
    "index values read at once": "streamshard.source.stored_dataset._COLUMN_CHUNK",
    "pages of a saved plan that are kept": "streamshard.source.saved_plans._KEPT_PAGES",
    "pages of ids unpacked at once": "streamshard.order.id_set._UNPACKED_PAGES",
    "weights handled at once": "streamshard.order.portions.AT_ONCE",
    "pools planned anew on a resume": "streamshard.order.epoch._FEW_POOLS",
    "pools counted in a round": "streamshard.order.recipes.rounds._COUNTED_POOLS",
    "rows packed whole at once": "streamshard.order.recipes.whole._MOST_STRETCH_ROWS",
}


def shrink(monkeypatch, size, value):
    """Lowers one of the `SIZES`, so that small data is treated as large data is."""
    monkeypatch.setattr(SIZES[size], value)


def lack_memory_files(monkeypatch):
    monkeypatch.setattr("streamshard.readers.memory_file.MemoryFile.create", lambda: None)


def forbid_index_columns(monkeypatch):
    def column(*_):
        raise AssertionError("An index column was read.")

    monkeypatch.setattr("streamshard.source.stored_dataset.StoredDataset.column", column)


def watch_reshuffling(monkeypatch):
    """Returns a list that gains the number of unseen samples whenever a recipe shuffles an earlier round again."""
    counts, find = [], Leftover._find_unseen

    def watched(leftover, number):
        pieces, offsets = find(leftover, number)
        counts.append(len(pieces.samples))
        return pieces, offsets

    monkeypatch.setattr(Leftover, "_find_unseen", watched)
    return counts


def watch_measuring(monkeypatch):
    """Returns a list that gains each block whose lengths are read to plan an epoch."""
    measured, measure = [], Selection._measure

    def watched(selection, blocks, *rest):
        measured.extend(blocks)
        return measure(selection, blocks, *rest)

    monkeypatch.setattr(Selection, "_measure", watched)
    return measured


def stays_in_its_block(dataset, name):
    """Whether this field is large enough to be copied only when its batch is made."""
    return next(field.large for field in dataset.planner.source.fields if field.name == name)


def load_samples(dataset, ids):
    """Loads these samples as a reader does. Returns a function that holds their memory and gives them as dicts."""
    source = dataset.planner.source
    samples, rows = load(source.catalog, source.fields, ids, {}, ())
    return lambda: samples.dicts(rows)


def loads_by_step(dataset):
    """A generator that yields, for each step, a weak reference to what was loaded for it and that load's steps."""

    def serve(loaded):
        for _ in loaded.steps:
            yield weakref.ref(loaded), len(loaded.steps)

    return dataset.planner.stream(dataset.position(), 0, 1, dataset.job(dataset.maker).options, serve, Tally())


def memory_of_a_reader():
    """Returns a reader's function like `np.empty`, and its function that frees all unused memory."""
    spares = Spares()
    spares.keeps = True
    return spares.empty, spares.release


def sent_to_a_reader(dataset):
    """The pickle from which a reader plans this Dataset's batches."""
    return pickle.dumps(dataset.planner)


def compared_between_ranks(dataset):
    """What `check_agreement` compares."""
    return dataset.planner.describe(dataset.position())


def decode_on_the_cpu(monkeypatch, decode_jpegs):
    """Sends images the GPU's way on any device, with this function in place of nvJPEG's one call."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr("streamshard.training.device_decoding._STREAMS", 1)  # The interpreter is not for threads.
    monkeypatch.setattr("streamshard.decode.cuda.can_decode_on", lambda device: device is not None)
    monkeypatch.setattr("streamshard.decode.cuda.decode_jpegs", decode_jpegs)


def resize_kernel_source():
    """The kernel that crops and scales images, as Triton's compiler takes it."""
    from triton.compiler import ASTSource

    from streamshard.decode.resize_kernel import COLUMNS, resize

    types = {"table": "*i64", "out": "*u8", "height": "i32", "width": "i32"}
    constants = {"COLUMNS": COLUMNS, "BLOCK": 256}
    return ASTSource(resize, types | dict.fromkeys(constants, "constexpr"), constants)


def pin_without_a_gpu(batch):
    """The batch as a Loader pins it, which a Loader does only where there is a GPU."""
    return devices.pinned(batch)


def device_of_collectives(backends):
    """The type of device on which ranks add numbers up, under backends that may need a GPU."""
    return distributed._device_type(backends)


def names_expected_in_frameworks():
    """For each module of a framework that the package looks into, the text that it relies on, split by bars."""
    fit_loop = "def on_advance_start|_set_sampler_epoch(|_combined_loader_states_to_load|restarted_on_epoch_end"
    fit_loop += "|def setup_data|except StopIteration"
    return {
        **dict.fromkeys(frameworks._FABRIC, "_set_sampler_epoch(|__dict__.update(dataloader.__dict__)"),
        **dict.fromkeys(frameworks._FABRIC_ITSELF, "def _requires_distributed_sampler|dataloader.sampler"),
        **dict.fromkeys(frameworks._TORCHDATA, "try_to_deserialize("),
        **dict.fromkeys(frameworks._ACCELERATE, "class DataLoaderShard|class IterableDatasetShard"),
        **dict.fromkeys(frameworks._LIGHTNING, fit_loop),
        **dict.fromkeys(frameworks._LIGHTNING_EVALUATION, "class _EvaluationLoop"),
        "lightning.pytorch.loops.loop": "def is_resuming|def restarting",
        "lightning.pytorch.loops.training_epoch_loop": "restarted_on_train_batch_end|def reset_restart_stage",
        "lightning.pytorch.utilities.combined_loader": "self._mode|def flattened",
        **dict.fromkeys(frameworks._ACCELERATOR, 'getattr(data_loader, "_is_accelerate_prepared"'),
        "accelerate.checkpointing": "use_stateful_dataloader",
    }
