"""Settings and fixtures for every test. Nothing here reaches beyond loopback."""

import gc
import os
import signal
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from hypothesis import HealthCheck, settings

from tests.faults import FaultProxy
from tests.servers import BUCKET, s3_server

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
