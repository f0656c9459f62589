"""Turns the stored results of `make gpu`'s parts into one page."""

from typing import Any

Record = dict[str, Any]

REHEARSAL_NOTICE = (
    "**This was a rehearsal on a CPU, at small sizes. These are not GPU figures.** It shows only that the code runs, "
    "so no figure is judged."
)


def render(names: list[str], records: dict[str, Record]) -> str:
    """`records` are of those parts that have been run."""
    lines = ["# pdray on a GPU", ""]
    if any(record["rehearsal"] for record in records.values()):
        lines = ["# A rehearsal of pdray's GPU run", "", REHEARSAL_NOTICE, ""]
    lines += [f"{machine}  " for machine in dict.fromkeys(record["machine"] for record in records.values())]
    parts = [
        [name, record["outcome"], record["summary"], f"{record['seconds']:.0f}", record["ended"]]
        if (record := records.get(name))
        else [name, "not run", "", "", ""]
        for name in names
    ]
    lines += _table("Parts", ["Part", "Outcome", "", "Seconds", "Ended"], parts)
    figures = [_figure_row(figure, record) for record in records.values() for figure in record["figures"]]
    lines += _table("Figures", ["What", "Figure", "Floor", "Share of the floor's speed", "Target", "Verdict"], figures)
    checks = [check for record in records.values() for check in record["checks"]]
    rows = [[check["name"], check["outcome"], check["why"], check["advice"]] for check in checks]
    lines += _table("pdray check", ["Line", "Outcome", "Why", "What to do"], rows)
    for name, record in records.items():
        if record["outcome"] == "failed":
            lines += ["", f"## The end of {name}.log", "", *(f"    {line}" for line in record["log_tail"])]
    return "\n".join([*lines, ""])


def _figure_row(figure: Record, record: Record) -> list[str]:
    def amount(value: float | None) -> str:
        return "" if value is None else f"{value:,.{0 if value >= 1000 else 3}f} {figure['unit']}"

    share = "" if figure["share"] is None else f"{figure['share']:.1%}"
    verdict = "not a GPU figure" if record["rehearsal"] else figure["verdict"]
    return [figure["what"], amount(figure["value"]), amount(figure["floor"]), share, figure["target"], verdict]


def _table(title: str, header: list[str], rows: list[list[str]]) -> list[str]:
    cells = [[cell.replace("|", "\\|") for cell in row] for row in [header, ["---"] * len(header), *rows]]
    return ["", f"## {title}", "", *(f"| {' | '.join(row)} |" for row in cells)] if rows else []
