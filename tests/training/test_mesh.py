"""Processes that hold one model between them get the same batches."""

import warnings

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import streamshard as ss
from tests.datasets import write_tokens
from tests.full import slow
from tests.processes import run_on_ranks

MESHES = {
    "dp tp": ((2, 2), [0, 0, 1, 1]),
    "pp data_parallel": ((2, 2), [0, 1, 0, 1]),
    "dp_replicate dp_shard ep": ((2, 2, 1), [0, 1, 2, 3]),
    "cp tensor_parallel": ((2, 2), [0, 0, 0, 0]),
}


def refusal(url, **options):
    with pytest.raises(ss.SettingsError) as error:
        ss.Dataset(url, **options)
    return str(error.value)


def read_on_meshes(url):
    warnings.filterwarnings("error", "All 4 processes")
    results = {}
    for names, (shape, _) in MESHES.items():
        dataset = ss.Dataset(url, batch_size=2, mesh=init_device_mesh("cpu", shape, mesh_dim_names=(*names.split(),)))
        ss.distributed.check_agreement(dataset)
        results[names] = [batch["id"].tolist() for batch in dataset]
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "tp"))
    results["refused"] = [
        refusal(url, mesh=mesh),
        refusal(url, mesh=init_device_mesh("cpu", (4,))),
        refusal(url, mesh=init_device_mesh("cpu", (4,), mesh_dim_names=("dp_cp",))),
        refusal(url, mesh=mesh["tp"]),
        refusal(url, mesh=mesh, rank=dist.get_rank()),
    ]
    return results


@slow
def test_ranks_share_batches_along_a_model_and_split_them_along_the_data(tmp_path):
    url = write_tokens(tmp_path, [3] * 16)
    for process, results in enumerate(run_on_ranks(read_on_meshes, 4, url)):
        for names, (_, ranks) in MESHES.items():
            expected = ss.Dataset(url, batch_size=2, rank=ranks[process], world_size=max(ranks) + 1)
            assert results[names] == [batch["id"].tolist() for batch in expected], names
        assert all("rank= and world_size=" in message for message in results["refused"])
