"""Settings and fixtures for every test. Nothing here reaches beyond loopback."""

import gc
import os
import signal
import sys
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from hypothesis import HealthCheck, settings

from tests import threads
from tests.faults import FaultProxy
from tests.internals.storage import use_readers_for_small_data
from tests.servers import BUCKET, s3_server
from tests.stand_ins import stand_in

# Set on import, so that workers, ranks and commands inherit them, and no test finds the developer's own credentials.
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    # Without these, gcsfs asks the cloud's metadata address what it runs on, even with an anonymous token.
    GCSFS_NO_TELEMETRY="1",
    NO_GCE_CHECK="true",
)
for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
    os.environ.pop(name, None)

# A shell starts its background jobs with Ctrl-C ignored, which the tests and their processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported by now stays for good, so no later search for garbage need go through it."""
    result = yield
    gc.collect()
    gc.freeze()
    return result


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def earlier_threads() -> None:
    threads.EARLIER.clear()
    threads.EARLIER.update(threading.enumerate())


@pytest.fixture(autouse=True, scope="session")
def own_state(tmp_path_factory: pytest.TempPathFactory) -> None:
    """Keeps the folders that conversions in place may read out of the developer's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def readers(monkeypatch: pytest.MonkeyPatch) -> None:
    """Has Loaders read in another process, however small their data."""
    use_readers_for_small_data(monkeypatch)


@dataclass(frozen=True)
class S3:
    """An empty prefix on the test server, and the `storage_options` that reach it."""

    url: str
    options: dict[str, Any]


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """The folder of real corpora and format samples, which is too large to keep in the repository."""
    folder = os.environ.get("STREAMSHARD_TEST_DATA")
    if not folder:
        pytest.skip("needs real corpora: set STREAMSHARD_TEST_DATA to the folder that holds corpora/ and formats/")
    if not Path(folder).is_dir():
        pytest.fail(f"STREAMSHARD_TEST_DATA is {folder}, which is not a folder")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """moto, or SeaweedFS where STREAMSHARD_TEST_SEAWEEDFS names its program."""
    with s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint: str) -> S3:
    return S3(
        url=f"s3://{BUCKET}/{uuid.uuid4().hex}",
        options={"key": "testing", "secret": "testing", "endpoint_url": s3_endpoint},
    )


@pytest.fixture(scope="session")
def proxy_process(s3_endpoint: str) -> Iterator[FaultProxy]:
    with FaultProxy(s3_endpoint) as proxy:
        yield proxy


@pytest.fixture
def proxy(proxy_process: FaultProxy) -> FaultProxy:
    """The fault proxy in front of the S3 server, with no faults set."""
    proxy_process.set()
    return proxy_process


@pytest.fixture
def proxied(s3: S3, proxy: FaultProxy) -> S3:
    """The prefix of `s3`, reached through `proxy`."""
    return S3(s3.url, {**s3.options, "endpoint_url": proxy.endpoint})


@dataclass(frozen=True)
class Served:
    """An empty local `folder`, which is also at `url` with these `storage_options`, by way of `proxy`."""

    url: str
    options: dict[str, Any]
    folder: Path
    proxy: FaultProxy


@pytest.fixture(scope="session")
def stand_in_process(tmp_path_factory: pytest.TempPathFactory) -> Iterator[tuple[Path, FaultProxy]]:
    folder = tmp_path_factory.mktemp("served")
    with stand_in(folder) as endpoint, FaultProxy(endpoint) as proxy:
        yield folder, proxy


@pytest.fixture
def served(stand_in_process: tuple[Path, FaultProxy]) -> Served:
    """A folder on a plain HTTP server."""
    (root, proxy), name = stand_in_process, f"datasets/tests/r{uuid.uuid4().hex}"
    (root / name).mkdir(parents=True)
    proxy.set()
    return Served(f"{proxy.endpoint}/files/{name}", {}, root / name, proxy)


@pytest.fixture
def hub(served: Served) -> Served:
    """A dataset repository on a stand-in for the Hugging Face Hub, which cannot be written through its URL."""
    options = {"endpoint": served.proxy.endpoint, "token": False}
    return Served(f"hf://datasets/tests/{served.folder.name}", options, served.folder, served.proxy)


@pytest.fixture
def gcs(served: Served) -> Served:
    """A prefix on a stand-in for Google Cloud Storage."""
    pytest.importorskip("gcsfs")
    options = {"endpoint_url": served.proxy.endpoint, "token": "anon"}
    return Served(f"gs://datasets/tests/{served.folder.name}", options, served.folder, served.proxy)
