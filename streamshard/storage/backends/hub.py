"""The Hugging Face Hub, through huggingface_hub."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping
from typing import Any

from streamshard.storage import attempts
from streamshard.storage.backends.base import Backend
from streamshard.storage.refusals import Refusal
from streamshard.storage.responses import PROGRESS_BYTES, Fetched, Receiver, range_headers
from streamshard.storage.web_pages import WebPage, is_html


class Hub(Backend):
    """Reads a range with one request. The Hub's own files read ahead, list their folder first, and retry unseen."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        from huggingface_hub import get_session

        # With more workers, a listing's pages would arrive on threads that no attempt knows of.
        super().__init__(url, {"max_workers": 1, **options, "skip_instance_cache": True})
        self._lock = threading.Lock()
        self.shows_progress = hasattr(get_session(), "event_hooks")  # Before version 1, the client was requests.

    def files(self) -> Any:
        """The Hub's file system, after making sure that its HTTP client reports each response to us."""
        from huggingface_hub import get_session

        # The library replaces its client after a failure.
        if self.shows_progress and self._answered not in (hooks := get_session().event_hooks["response"]):
            hooks.append(self._answered)
        return self._files

    def fetch(self, path: str, start: int, end: int | None, files: Any) -> Fetched:
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        session: Any = get_session()
        url = self._url(path)
        headers = build_hf_headers(token=files.token) | range_headers(start, end)
        send = session.stream if self.shows_progress else functools.partial(session.request, stream=True)
        with send("GET", url, headers=headers, timeout=60) as response:
            if response.status_code >= 300:
                raise Refusal(response.status_code, response.headers)
            # The ETag is that of the download server, and not the version that the Hub lists.
            about = {name.lower(): value for name, value in response.headers.items()} | {"etag": ""}
            receiver = Receiver(path, about, start, end)
            chunks = response.iter_bytes() if self.shows_progress else response.iter_content(PROGRESS_BYTES)
            for chunk in chunks:
                if not receiver.add(chunk):
                    break
        return receiver.result()

    def _url(self, path: str) -> str:
        """The HTTP URL from which a file of a repository or a bucket is downloaded."""
        from huggingface_hub import hf_hub_url

        try:
            with self._lock:  # Only the first asks the Hub about the repository, which has a lower limit than files.
                file = self._files.resolve_path(path)
        except FileNotFoundError:
            self._files.invalidate_cache()  # It may be there, or open to us, the next time.
            raise
        if not hasattr(file, "repo_id"):  # It is in a bucket.
            return str(self._files.url(path))
        where = {"repo_type": file.repo_type, "revision": file.revision, "endpoint": self._files.endpoint}
        return str(hf_hub_url(file.repo_id, file.path_in_repo, **where))

    @staticmethod
    def _answered(response: Any) -> None:
        """The client's hook for a response. It refuses a web page from the API, and tells the current attempt."""
        is_api = "/api/" in response.url.path
        if attempts.current.get() and is_api and response.is_success and is_html(response.headers.get("Content-Type")):
            raise WebPage
        attempts.note_answer(response.status_code, response.headers)  # The library does the waiting.
