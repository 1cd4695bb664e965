"""Results that print themselves, show in a notebook and save."""

from dataclasses import fields

from rich.console import RenderableType

from gainstage.checkup.results import Checkup, History
from gainstage.render import as_text
from gainstage.render.reports import checkup_view, history_view


class Presented:
    """One result in every form: text, Rich, HTML, a picture and JSON."""

    def __rich__(self) -> RenderableType:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self.__rich__())


class Report(Presented, Checkup):
    """What `check` and `fix` return. Print it, show it in a notebook, or `save` it."""

    def __rich__(self) -> RenderableType:
        return checkup_view(self)

    def compared_with(self, before: Checkup) -> "Report":
        """This report, with an earlier one drawn beside it in pages and pictures."""
        return Report(
            **{item.name: getattr(self, item.name) for item in fields(Checkup)} | {"before": before}
        )


class WatchReport(Presented, History):
    """What `watch` yields. Print it, show it in a notebook, or `save` it, during training or after."""

    def __rich__(self) -> RenderableType:
        return history_view(self)
