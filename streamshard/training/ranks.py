"""Finding this process's rank and the world size."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import torch.distributed as dist

from streamshard.arguments import whole_number
from streamshard.errors import SettingsError
from streamshard.frameworks import WHEN_RANKS_ARE_KNOWN
from streamshard.storage.threads import cores

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# Only srun sets the second. In a batch script, SLURM_NTASKS counts tasks that may never be started.
_SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
_PMI = ("PMI_RANK", "PMI_SIZE")  # MPICH and Intel MPI set these, and so does srun --mpi=pmi2.
# srun comes last, because an mpiexec in a Slurm job uses it to start one helper on each node.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    _PMI,
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    _SRUN,
)
_MODEL_DIMENSIONS = ("tp", "cp", "sp", "pp", "tensor_parallel")
_PASS_RANKS = "Leave mesh out, and pass the data-parallel rank= and world_size=."
_INTERACTIVE_JOBS = ("interactive", "bash", "sh", "zsh", "csh", "tcsh", "ksh", "fish")


def cores_of_rank() -> int:
    """This process's share of the cores, among the ranks of its machine. Past 16, threads would wait for the GIL."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, min(16, cores() // max(1, int(ranks) if ranks.isdecimal() else 1)))


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def find_rank(rank: int | None, world_size: int | None, mesh: DeviceMesh | None = None) -> tuple[int, int]:
    """The rank and world size: from the arguments, else the process group, else the launcher, else 0 of 1."""
    if mesh is not None:
        if rank is not None or world_size is not None:
            raise SettingsError("mesh decides the rank and the world size. Leave out rank= and world_size=.")
        rank, world_size = place_in_mesh(mesh)
    if rank is None or world_size is None:
        found_rank, found_size = _detect()
        if rank is None and world_size not in (None, 1, found_size):
            raise SettingsError(
                f"world_size={world_size} needs rank= too: this process is {found_rank} of {found_size}."
            )
        rank = (0 if world_size == 1 else found_rank) if rank is None else rank
        world_size = found_size if world_size is None else world_size
    world_size = whole_number(world_size, "world_size")
    return whole_number(rank, f"With world_size={world_size}, rank", 0, world_size - 1), world_size


def place_in_mesh(mesh: DeviceMesh) -> tuple[int, int]:
    """This process's data-parallel rank, and the number of such ranks. Processes that hold one model share a rank."""
    if not hasattr(mesh, "mesh_dim_names"):
        raise SettingsError(f"mesh must be a torch DeviceMesh, not {mesh!r:.80}.")
    if (coordinates := mesh.get_coordinate()) is None:
        raise SettingsError(f"This process is not in the mesh. {_PASS_RANKS}")
    names = mesh.mesh_dim_names or ("",) * mesh.ndim
    rank, world_size = 0, 1
    for name, size, coordinate in zip(names, mesh.shape, coordinates, strict=True):
        if _splits_data(name):
            rank = rank * size + coordinate
            world_size *= size
        elif size > 1 and name not in _MODEL_DIMENSIONS:
            raise SettingsError(
                f"The mesh's dimension {name or 'without a name'!r} does not say whether its {size} ranks share their "
                f"batches, as along {', '.join(_MODEL_DIMENSIONS)}, or split them, as along dp* and data_parallel. "
                f"{_PASS_RANKS}"
            )
    if not any(map(_splits_data, names)) and mesh.size() < dist.get_world_size():
        raise SettingsError(
            f"This mesh holds {mesh.size()} of the {dist.get_world_size()} processes and has no data-parallel "
            "dimension, so all would read the same samples. Pass the whole mesh, or rank= and world_size=."
        )
    return rank, world_size


def _splits_data(dimension: str) -> bool:
    """Whether the ranks along the mesh's dimension of this name read different batches.

    A flattened dimension such as dp_shard_cp also spans ranks that share their batches.
    """
    named_so = dimension.startswith("dp") or dimension == "data_parallel"
    return named_so and not set(dimension.split("_")) & set(_MODEL_DIMENSIONS)


def group_place() -> tuple[int, int] | None:
    """This process's rank and the world size, if there is a process group."""
    return (dist.get_rank(), dist.get_world_size()) if in_process_group() else None


def refuse_stale_rank(assumed: tuple[int, int], place: tuple[int, int] | None) -> None:
    """Raises if the rank and world size that a Dataset `assumed` are not the process group's `place` now."""
    if place and place != assumed:
        raise SettingsError(
            f"This Dataset was made as rank {assumed[0]} of {assumed[1]}, but the process is now rank {place[0]} of "
            f"{place[1]}, so ranks would read the same samples. Make it once the process group exists: "
            f"{WHEN_RANKS_ARE_KNOWN}. Or give it mesh=, or rank= and world_size=."
        )


def launcher_variables() -> tuple[str, str] | None:
    """The names of the environment variables that give this process its rank and the world size."""
    for names in _LAUNCHERS:
        if _are_set(names) and not (_set_by_srun(names) and _in_srun_shell()):
            return names
    return None


def _are_set(names: tuple[str, str]) -> bool:
    """Whether both of these environment variables hold a number."""
    return all(os.environ.get(name, "").isdecimal() for name in names)


def _set_by_srun(names: tuple[str, str]) -> bool:
    """Whether these variables for the rank and world size come from Slurm's srun, and not another launcher."""
    if names == _PMI and "MPI_LOCALRANKID" not in os.environ:  # Only an mpiexec sets this.
        return all(os.environ[own] == os.environ.get(slurms) for own, slurms in zip(_PMI, _SRUN, strict=True))
    return names == _SRUN


def _in_srun_shell() -> bool:
    """Whether this process was started from the shell of `srun --pty bash`, whose other tasks do not run it."""
    interactive = "SLURM_PTY_PORT" in os.environ or os.environ.get("SLURM_JOB_NAME") in _INTERACTIVE_JOBS
    task = os.environ.get("SLURM_TASK_PID")
    if not interactive or int(os.environ["SLURM_PROCID"]) or task == str(os.getpid()):
        return False
    # The tasks of an srun that is typed in that shell inherit its marks, but they have no terminal.
    try:
        return os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except OSError:
        return True


def _detect() -> tuple[int, int]:
    """The rank and world size of the process group, else of the launcher's variables, else 0 of 1."""
    if place := group_place():
        return place
    if not (names := launcher_variables()):
        return 0, 1
    rank, size = (int(os.environ[name]) for name in names)
    return rank, size
