"""A Loader whose batches arrive on a framework's device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from streamshard.errors import SettingsError
from streamshard.training.loader import Loader


class OnDevice:
    """Stands in for the Loader. It fetches nothing ahead, so the Loader's position stays that of the training loop."""

    def __init__(self, loader: Loader, move: Callable[[Any], Any]) -> None:
        if not isinstance(loader, Loader):
            raise SettingsError(f"Expected a streamshard.Loader, not {type(loader).__name__}.")
        loader.dataset.check_use()
        self._loader, self._move = loader, move

    def __iter__(self) -> Iterator[Any]:
        return (self._move(batch) for batch in self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    # Checkpointers look for these two on the class.
    def state_dict(self) -> dict[str, str]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)
