"""Which parts of the model an update has yet to bring."""

from collections.abc import Container, Iterable, Iterator, Mapping

from pdray.protocol.quantization import FP8_TYPE, SCALES_SUFFIX, unpaired_message
from pdray.protocol.updates import Part, Written
from pdray.protocol.weight_layout import Window


class Coverage:
    """Writers may cut a tensor in any way, and their parts may overlap."""

    def __init__(self, tensors: Mapping[str, Window]) -> None:
        self._tensors = tensors
        self._gaps: dict[str, list[Window]] = {}  # of the tensors that have been touched
        self._partners: dict[str, str] = {}  # both as in `Written`
        self._quantized: set[str] = set()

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

    def add_written(self, written: Written) -> list[str]:
        self._partners |= written.partners
        self._quantized.update(written.quantized)
        return self.add(written.parts)

    def add_checkpoint(self, names: list[str]) -> None:
        """A folder holds each matrix with its scales, so it replaces both, whatever came before."""
        self.add(map(Part, names))
        replaced = {name for scales in names if scales.endswith(SCALES_SUFFIX) for name in _pair(scales)}
        self._partners = {name: partner for name, partner in self._partners.items() if name not in replaced}
        self._quantized -= replaced

    def missing(self, *, partial: bool = False) -> list[str]:
        """A partial update may leave a tensor out, but not half of one."""
        return [name for name in self._tensors if self._gaps.get(name, not partial)]

    def untouched(self, excused: Container[str]) -> list[str]:
        return [name for name in self._tensors if name not in self._gaps and name not in excused]

    def why_mispaired(self) -> str | None:
        """Why a matrix in FP8 might serve with scales that were made for other values, if one might."""
        for name, partner in self._partners.items():
            if partner not in self._partners:
                return unpaired_message(name, partner)
            if name in self._quantized:
                return f"tensor {name!r} came both in {FP8_TYPE} and in 16 or 32 bits; send it in one form"
        return None


def _pair(scales: str) -> tuple[str, str]:
    return scales.removesuffix(SCALES_SUFFIX), scales


def _without(gap: Window, cover: Window) -> Iterator[Window]:
    rows, columns = gap.overlap(cover)
    if not (rows and columns):
        yield gap
        return
    above_and_below = range(gap.rows.start, rows.start), range(rows.stop, gap.rows.stop)
    beside = range(gap.columns.start, columns.start), range(columns.stop, gap.columns.stop)
    yield from (Window(rest, gap.columns) for rest in above_and_below if rest)
    yield from (Window(rows, rest) for rest in beside if rest)
