"""A bucket on SeaweedFS, for the sections that stream: `with bucket() as endpoint: url = upload(folder, endpoint)`."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import boto3

from tests.servers import BUCKET, KEY, SECRET, WEED, seaweedfs


@contextlib.contextmanager
def bucket(*flags: str) -> Iterator[str]:
    """Starts the server and gives its address. Meanwhile, the environment points every S3 client at it."""
    weed = WEED or subprocess.check_output(["tools/seaweedfs"], text=True).strip()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
            os.environ.pop(name, None)
        os.environ.update(
            AWS_ACCESS_KEY_ID=KEY,
            AWS_SECRET_ACCESS_KEY=SECRET,
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        )
        with seaweedfs(folder, weed, *flags) as endpoint:
            os.environ["AWS_ENDPOINT_URL"] = endpoint
            yield endpoint


def upload(folder: Path, endpoint: str) -> str:
    """Copies a folder into the bucket, and gives its URL there."""
    client = boto3.client("s3", endpoint_url=endpoint)
    for path in folder.rglob("*"):
        if path.is_file():
            client.put_object(Bucket=BUCKET, Key=str(path.relative_to(folder.parent)), Body=path.read_bytes())
    os.sync()
    return f"s3://{BUCKET}/{folder.name}"
