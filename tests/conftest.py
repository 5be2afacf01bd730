"""Settings and fixtures for every test. Nothing here reaches beyond loopback."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from hypothesis import HealthCheck, settings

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

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")

BUCKET = "streamshard-tests"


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
    """A moto server with one bucket. It has its own process, since tests fork and a server thread would not survive."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"
    log = tmp_path_factory.mktemp("moto") / "server.log"
    with log.open("wb") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], stdout=output, stderr=output
        )
    try:
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + 60
        while True:
            try:
                without_proxy.open(urllib.request.Request(f"{endpoint}/{BUCKET}", method="PUT"), timeout=30).close()
                break
            except OSError as error:
                if server.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"moto did not start ({error}):\n{log.read_text()}")
                time.sleep(0.1)
        yield endpoint
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def s3(s3_endpoint: str) -> S3:
    return S3(
        url=f"s3://{BUCKET}/{uuid.uuid4().hex}",
        options={"key": "testing", "secret": "testing", "endpoint_url": s3_endpoint},
    )
