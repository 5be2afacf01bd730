"""S3 servers on loopback, each with one bucket, for tests and benchmarks: `with s3_server(folder) as endpoint`.

Each has its own process, since tests fork and a server thread would not survive.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session

BUCKET = "streamshard-tests"
KEY = SECRET = "testing"
WEED = os.environ.get("STREAMSHARD_TEST_SEAWEEDFS")  # The path of the weed program, which tools/seaweedfs prints.


def s3_server(folder):
    """SeaweedFS if the environment names it, or else moto."""
    return seaweedfs(folder, WEED) if WEED else moto(folder)


def moto(folder):
    (port,) = free_ports(1)
    return _serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port, Path(folder))


def seaweedfs(folder, weed, *flags):
    folder = Path(folder).resolve()
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    command = [
        *(weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *(
            "-s3",
            "-s3.port.iceberg=0",
            "-s3.config=s3.json",
            "-s3.localSocket=s3.sock",
            "-filer.localSocket=filer.sock",
        ),
        *("-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=100MiB"),
        *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
        *flags,
    ]
    return _serving(command, ports[0], folder)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]


@contextlib.contextmanager
def _serving(command, port, folder):
    endpoint, log = f"http://127.0.0.1:{port}", folder / "server.log"
    with log.open("wb") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, cwd=folder)
    try:
        client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
        )
        deadline = time.monotonic() + 90
        while True:
            try:
                with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou):
                    client.create_bucket(Bucket=BUCKET)
                # SeaweedFS answers at once, but one of its first writes waits about 15 s for volumes.
                for number in range(3):
                    client.put_object(Bucket=BUCKET, Key=f"ready/{number}", Body=os.urandom(1 << 16))
                break
            except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The S3 server did not start:\n{log.read_text()[-4000:]}") from error
                time.sleep(0.1)
        client.close()
        yield endpoint
    finally:
        server.kill()
        server.wait()
