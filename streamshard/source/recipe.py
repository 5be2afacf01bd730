"""A recipe: named sources, and the phases in which a run takes from them."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from streamshard.arguments import is_real, one_of
from streamshard.errors import SettingsError
from streamshard.source.mixing import MOST_SOURCES, mix, open_all, weights_by_name
from streamshard.source.phase import Phase
from streamshard.source.recipe_file import read_recipe
from streamshard.source.source import Source
from streamshard.source.yaml_file import Keys
from streamshard.storage.store import Url

_LONGEST_NAME = 100


class Recipe:
    """A whole run without epochs, which takes from each source pass after pass, in the shares of each phase.

    It may be edited at a restart or by `Loader.set_weights`, and each source then goes on with the data that it has not
    yet given. Its `names`, `sources` and `phases` can be read back.

    Args:
        sources: A dict of Sources or URLs by name. Each is one stored dataset, filtered or not.
        phases: A list of `ss.Phase`.
        by: What the weights count: "tokens" or "samples".
        max_passes: A Dataset refuses a run that would go through a source more often. A number, or a dict by name.
        storage_options: Options for the file system of those URLs.
        locate: Gives a value's place in its file, for error messages. Only `Recipe.load` needs it.

    Example:
        phases = [ss.Phase(steps=1000, weights={"web": 8, "code": 2}), ss.Phase(steps=200, weights={"code": 1})]
        recipe = ss.Recipe({"web": "data/web", "code": "data/code"}, phases)
        dataset = ss.Dataset(recipe, pack=2048, batch_size=8)
    """

    def __init__(
        self,
        sources: Mapping[str, Source | Url],
        phases: Sequence[Phase],
        by: str = "tokens",
        max_passes: float | Mapping[str, float] | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        locate: Callable[[Keys], str] | None = None,
    ) -> None:
        self._locate = locate
        with self.at("by"):
            self.by = one_of(by, "by", ("tokens", "samples"))
        with self.at("sources"):
            named = isinstance(sources, Mapping) and all(
                isinstance(n, str) and 0 < len(n) <= _LONGEST_NAME for n in sources
            )
            if not named or not 0 < len(sources) <= MOST_SOURCES:
                raise SettingsError(
                    f'A recipe takes 1 to {MOST_SOURCES:,} sources by name, as in {{"web": url}}. A name is text of '
                    f"up to {_LONGEST_NAME} characters."
                )
        self.names = list(sources)
        with self.at("phases"):
            if not isinstance(phases, list | tuple) or not phases or not all(isinstance(one, Phase) for one in phases):
                raise SettingsError("A recipe takes a list of at least one ss.Phase.")
        self.phases = tuple(phases)
        for number, phase in enumerate(self.phases):
            with self.at("phases", number, "weights"):
                if phase.weights is not None:
                    weights_by_name(phase.weights, self.names)
        with self.at("phases", 0, "ramp"):
            if self.phases[0].ramp:
                raise SettingsError("The first phase has no weights before it to ramp from.")
        with self.at("max_passes"):
            self.max_passes = _passes_by_name(max_passes, self.names)
        self.sources = dict(zip(self.names, open_all(sources.values(), storage_options), strict=True))
        for name, source in self.sources.items():
            with self.at("sources", name):
                _check_source(name, source)
        with self.at("sources"):
            self.source = _mixed(self.sources)

    @staticmethod
    def load(url: Url, storage_options: Mapping[str, Any] | None = None) -> Recipe:
        """Reads a recipe from a YAML file.

        Args:
            url: The file. Relative paths in it count from its folder.
            storage_options: Options for the file system, such as {"anon": True}.

        Example:
            recipe = ss.Recipe.load("recipe.yaml")
        """
        return Recipe(**read_recipe(url, storage_options))

    def with_views(self, view: Callable[[Source], Source]) -> Recipe:
        """Returns the same recipe with `view` applied to each source."""
        recipe = copy.copy(self)
        recipe.sources = {name: view(source) for name, source in self.sources.items()}
        recipe.source = _mixed(recipe.sources)
        return recipe

    def __repr__(self) -> str:
        return f"<Recipe of {len(self.phases)} phases over {', '.join(self.names)}>"

    @contextlib.contextmanager
    def at(self, *keys: str | int) -> Iterator[None]:
        """Puts the place of the value at these keys in front of any `SettingsError` that is raised inside."""
        try:
            yield
        except SettingsError as error:
            places = [self._locate(keys)] if self._locate else []
            places += [f"phases[{keys[1]}]"] if keys[0] == "phases" and len(keys) > 1 else []
            raise SettingsError(": ".join([*places, str(error)])) from None


def _mixed(sources: Mapping[str, Source]) -> Source:
    """Mixes the sources in order of name, so that the order in which they are listed changes no batch."""
    return mix({name: sources[name] for name in sorted(sources)})


def _passes_by_name(given: float | Mapping[str, float] | None, names: Sequence[str]) -> dict[str, float]:
    """Checks `max_passes`, and returns it as a dict of the sources that have a finite limit."""
    if given is None:
        return {}
    passes = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
    for name, most in passes.items():
        if name not in names:
            raise SettingsError(f"max_passes names {name!r}, which is no source. The sources are: {', '.join(names)}.")
        if not is_real(most) or not float(most) > 0:
            raise SettingsError(f"max_passes must be a number above 0, or a dict of such by name, not {most!r:.80}.")
    return {name: float(most) for name, most in passes.items() if most < math.inf}


def _check_source(name: str, source: Source) -> None:
    """Raises unless a source is one stored dataset, filtered or not, with at least one sample."""
    portion, *others = source.population().portions
    if others or source.view.per_epoch or not portion.is_filter:
        raise SettingsError(
            f"The source {name!r} mixes or repeats samples. A recipe's source is one stored dataset, filtered or not, "
            "and the phases' weights say how often it comes."
        )
    if not len(source):
        raise SettingsError(f"The source {name!r} is empty. Leave it out.")
