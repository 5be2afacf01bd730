"""Finding this process's rank and the world size."""

from __future__ import annotations

import os

import torch.distributed as dist

from streamshard.arguments import whole_number
from streamshard.errors import SettingsError
from streamshard.frameworks import WHEN_RANKS_ARE_KNOWN

# Only srun sets the second. In a batch script, SLURM_NTASKS counts tasks that may never be started.
_SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
_LAUNCHERS = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), _SRUN)
_INTERACTIVE_JOBS = ("interactive", "bash", "sh", "zsh", "csh", "tcsh", "ksh", "fish")


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and world size: from the arguments, else the process group, else the launcher, else 0 of 1."""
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


def group_place() -> tuple[int, int] | None:
    """This process's rank and the world size, if there is a process group."""
    return (dist.get_rank(), dist.get_world_size()) if in_process_group() else None


def refuse_stale_rank(assumed: tuple[int, int], place: tuple[int, int] | None) -> None:
    """Raises if the rank and world size that a Dataset `assumed` are not the process group's `place` now."""
    if place and place != assumed:
        raise SettingsError(
            f"This Dataset was made as rank {assumed[0]} of {assumed[1]}, but the process is now rank {place[0]} of "
            f"{place[1]}, so ranks would read the same samples. Make it once the process group exists: "
            f"{WHEN_RANKS_ARE_KNOWN}. Or give it rank= and world_size=."
        )


def launcher_variables() -> tuple[str, str] | None:
    """The names of the environment variables that give this process its rank and the world size."""
    for names in _LAUNCHERS:
        if all(os.environ.get(name, "").isdecimal() for name in names) and not (names == _SRUN and _in_srun_shell()):
            return names
    return None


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
    if place := group_place():
        return place
    if not (names := launcher_variables()):
        return 0, 1
    rank, size = (int(os.environ[name]) for name in names)
    return rank, size
