import inspect
import json
import os
import subprocess
import sys

import streamshard as ss
from tests.cli.running import fingerprint_of
from tests.integrations.conftest import require

_JOB = """
import os, signal, sys
import streamshard as ss

raw, out, marker = sys.argv[1:]

def die_once(sample):
    if sample["id"] == 250 and not os.path.exists(marker):
        open(marker, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return sample

ss.convert(raw, out, die_once, tokenizer="bytes", apart="id", engine="ray")
"""


def test_ray_survives_a_killed_worker_and_gives_the_same_dataset(tmp_path):
    require("ray")
    for n in range(5):
        lines = (json.dumps({"id": one, "text": "x" * (one % 9)}) for one in range(100 * n, 100 * n + 100))
        (tmp_path / f"{n}.jsonl").write_text("\n".join(lines))
    raw, marker = str(tmp_path / "*.jsonl"), tmp_path / "killed"
    command = [sys.executable, "-c", _JOB, raw, tmp_path / "ray", marker]
    subprocess.run(command, env=os.environ | {"RAY_ADDRESS": "local"}, check=True, timeout=200)
    assert marker.exists()
    ss.convert(raw, tmp_path / "local", lambda sample: sample, tokenizer="bytes", apart="id")
    assert [one["id"] for one in ss.open(tmp_path / "ray")] == list(range(500))
    assert fingerprint_of(tmp_path / "ray") == fingerprint_of(tmp_path / "local")


def test_ray_still_has_the_private_settings_that_keep_a_cluster_on_this_machine():
    require("ray")
    import ray

    assert isinstance(ray._private.ray_constants.ENABLE_RAY_CLUSTER, bool)
    assert '"_node_ip_address"' in inspect.getsource(ray.init)
