"""Which environments make a process one rank of several, and which only look so."""

import os
import pty
import subprocess

import pytest

import streamshard as ss
from tests.datasets import write_tokens

SRUN = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4", "SLURM_JOB_NAME": "train"}
SHELL = SRUN | {"SLURM_JOB_NAME": "bash", "SLURM_PTY_PORT": "40000"}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"), [3] * 40)


@pytest.fixture
def dataset_in(url, monkeypatch):
    def make(environment, **options):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return ss.Dataset(url, batch_size=1, **options)

    return make


@pytest.mark.parametrize(
    "environment",
    [
        SHELL,
        SHELL | {"SLURM_JOB_NAME": "debugging"},
        SRUN | {"SLURM_JOB_NAME": "bash"},
        SRUN | {"SLURM_JOB_NAME": "interactive"},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"},
        SHELL | {"PMI_RANK": "0", "PMI_SIZE": "4"},
        {"WORLD_SIZE": "4"},
        {"RANK": "", "WORLD_SIZE": ""},
    ],
)
def test_a_lone_process_reads_all_of_the_data(dataset_in, environment):
    dataset = dataset_in(environment)
    assert len(list(dataset)) == 40
    assert ss.distributed.check_agreement(dataset) is None


@pytest.mark.parametrize(
    ("environment", "place"),
    [
        (SRUN, (0, 4)),
        (SHELL | {"SLURM_PROCID": "2"}, (2, 4)),
        (SHELL | {"SLURM_TASK_PID": str(os.getpid())}, (0, 4)),
        (SHELL | {"RANK": "1", "WORLD_SIZE": "2"}, (1, 2)),
        (SHELL | {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, (0, 2)),
        ({"PMI_RANK": "2", "PMI_SIZE": "3"}, (2, 3)),
        ({"MV2_COMM_WORLD_RANK": "1", "MV2_COMM_WORLD_SIZE": "3"}, (1, 3)),
        (SRUN | {"PMI_RANK": "5", "PMI_SIZE": "8"}, (5, 8)),
        (SHELL | {"PMI_RANK": "0", "PMI_SIZE": "4", "MPI_LOCALRANKID": "0"}, (0, 4)),
        ({"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2"}, (1, 2)),
        ({"FLUX_TASK_RANK": "3", "FLUX_JOB_SIZE": "4"}, (3, 4)),
    ],
    ids=range(11),
)
def test_a_launcher_counts_even_if_it_was_started_in_that_shell(dataset_in, environment, place):
    dataset = dataset_in(environment)
    assert (dataset.rank, dataset.world_size) == place


@pytest.mark.parametrize(("terminal", "world_size"), [(True, 1), (False, 4)])
def test_a_script_that_wraps_each_task_is_told_from_the_shell_by_its_terminal(dataset_in, terminal, world_size):
    ends = pty.openpty() if terminal else os.pipe()
    with subprocess.Popen(["sleep", "60"], stdin=ends[1]) as task:
        try:
            assert dataset_in(SHELL | {"SLURM_TASK_PID": str(task.pid)}).world_size == world_size
        finally:
            task.kill()
            for end in ends:
                os.close(end)


@pytest.mark.parametrize("environment", [SRUN, {"RANK": "0", "WORLD_SIZE": "4"}])
def test_check_agreement_refuses_a_share_whose_other_ranks_it_cannot_see(dataset_in, environment):
    with pytest.raises(ss.SettingsError, match=f"rank 0 of 4, as {next(iter(environment))}.*world_size=1"):
        ss.distributed.check_agreement(dataset_in(environment))
    assert ss.distributed.check_agreement(dataset_in(environment, world_size=1)) is None


@pytest.mark.filterwarnings("error")
def test_check_agreement_needs_no_process_group_under_torchrun(dataset_in):
    dataset = dataset_in({"RANK": "1", "WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "none"})
    assert ss.distributed.check_agreement(dataset) is None
