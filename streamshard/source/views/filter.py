"""What the views that keep some samples and leave out the others have in common."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from streamshard.order.id_set import Bools, IdSet
from streamshard.order.portions import Portion
from streamshard.source import saved_plans
from streamshard.source.stored_dataset import each_of
from streamshard.source.views.view import Draw, Portions, Rule, View


class Filter(Rule):
    """A rule that keeps the samples that pass a test, each as often as before. What it has kept can be saved.

    A parent may have a sample at several positions. A filter keeps all its copies or none, so a view that chooses
    positions should give them to a `Subset`.
    """

    narrows = True

    @abstractmethod
    def passing(self, view: View, part: int) -> Iterator[Bools]:
        """Whether each stored sample of one of the view's parts passes, in chunks of any size.

        The bools go by id, and include the samples that the parent has left out.
        """

    def siblings(self) -> Sequence[Filter]:
        """Returns the filters whose results are saved along with this one's, such as the other side of a split."""
        return ()

    def apply(self, view: View, draw: Draw) -> Portions:
        """Returns the parent's portions, each limited to the samples that pass."""
        inherited = view.inherited(draw)

        def filtered(part: int) -> Portion:
            """Filters one part's portion, with the ids of a saved plan if there is one."""
            find = functools.partial(self._find, view, part, inherited[part])
            about = view.description_of(part)
            saved = saved_plans.load_ids(view.parts[part], about, find) if view.description else None
            return inherited[part].keeping(find() if saved is None else saved)

        return list(each_of(view.parts)(filtered, range(len(inherited))))

    def _find(self, view: View, part: int, inherited: Portion) -> IdSet:
        """Runs the test on one part, and returns those of the parent's samples that pass."""
        return inherited.within(self.passing(view, part))
