"""The private names in storage/backends/private_names.py still mean what they did."""

import inspect
import re
from pathlib import Path

import fsspec.asyn
import pytest

from streamshard import storage
from streamshard.storage.store import Store


@pytest.mark.parametrize(("package", "kind", "name"), [("s3fs", "S3", "_call_s3"), ("gcsfs", "GCS", "_call")])
def test_a_file_system_lists_through_the_coroutine_that_is_wrapped(package, kind, name):
    files = getattr(pytest.importorskip(package), f"{kind}FileSystem")
    assert inspect.iscoroutinefunction(inspect.unwrap(getattr(files, name)))
    assert any(f"self.{name}(" in inspect.getsource(base) for base in files.__mro__[:-1])


def test_a_signed_request_is_sent_again_without_being_built_again(s3):
    store, built = Store(s3.url, s3.options), []
    store.write("file", b"0123456789")
    files = store.remote.backend.files()
    client = fsspec.asyn.sync(files.loop, files.get_s3, files.split_path(store.remote.path())[0])
    client.meta.events.register("before-call.s3.GetObject", lambda **_: built.append(1))
    assert [store.read_range("file", start, start + 2) for start in (0, 4, 8)] == [b"01", b"45", b"89"]
    assert len(built) == 1


def test_no_other_file_of_storage_uses_a_private_name():
    private = re.compile(r"(?<!\bself)\._[a-z]")
    paths = Path(storage.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if private.search(path.read_text())] == ["private_names.py"]
