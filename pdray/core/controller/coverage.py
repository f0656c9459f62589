"""Which parts of the model an update has yet to bring."""

from collections.abc import Iterable, Iterator, Mapping

from pdray.protocol.updates import Part
from pdray.protocol.weight_layout import Window


class Coverage:
    """Writers may cut a tensor in any way, and their parts may overlap."""

    def __init__(self, tensors: Mapping[str, Window]) -> None:
        self._tensors = tensors
        self._gaps: dict[str, list[Window]] = {}  # of the tensors that have been touched
        self.partners: dict[str, str] = {}  # as in `Written`

    @property
    def is_empty(self) -> bool:
        return not self._gaps

    @property
    def touched(self) -> list[str]:
        return list(self._gaps)

    @property
    def whole(self) -> list[str]:
        return [name for name, gaps in self._gaps.items() if not gaps]

    def add(self, parts: Iterable[Part]) -> list[str]:
        """Returns those of the parts' tensors that are now whole."""
        touched = {}
        for name, window in parts:
            whole = self._tensors[name]
            gaps = self._gaps.get(name, [whole])
            touched[name] = self._gaps[name] = [rest for gap in gaps for rest in _without(gap, window or whole)]
        return [name for name, gaps in touched.items() if not gaps]

    def missing(self, *, partial: bool = False) -> list[str]:
        """A partial update may leave a tensor out, but not half of one."""
        return [name for name in self._tensors if self._gaps.get(name, not partial)]

    def unpaired(self) -> list[tuple[str, str]]:
        """Each tensor that came without its partner, and would serve with one that was made for other values."""
        return [(name, partner) for name, partner in self.partners.items() if partner not in self.partners]


def _without(gap: Window, cover: Window) -> Iterator[Window]:
    rows, columns = gap.overlap(cover)
    if not (rows and columns):
        yield gap
        return
    above_and_below = range(gap.rows.start, rows.start), range(rows.stop, gap.rows.stop)
    beside = range(gap.columns.start, columns.start), range(columns.stop, gap.columns.stop)
    yield from (Window(rest, gap.columns) for rest in above_and_below if rest)
    yield from (Window(rows, rest) for rest in beside if rest)
