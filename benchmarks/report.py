"""Results as text: for the terminal, and as the tables and the chart of the benchmarks' page."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

Records = Mapping[str, dict[str, Any]]

PAGE = Path(__file__).parents[1] / "docs/reference/benchmarks.md"
FIGURES = {
    # The heading, the format, and the unit.
    "file_bytes": ("Files", "{:,.2f} GB", 1e9),
    "seconds": ("Time", "{:.3f} s", 1),
    "small_seconds": ("On tiny files", "{:.3f} s", 1),
    "move_seconds": ("Of that, the move", "{:.3f} s", 1),
    "later_seconds": ("A later load", "{:.3f} s", 1),
    "rate": ("Rate", "{:.1f} GB/s", 1e9),
    "extra_bytes": ("Beside the weights", "{:,.0f} MB", 1e6),
    "disk_share": ("Share of the files read from the disk", "{:.2f}", 1),
    "fetched_share": ("Share of the files fetched", "{:.2f}", 1),
    "cpu_seconds_per_gb": ("CPU seconds for each GB", "{:.2f}", 1),
    "setting": ("Best setting", "{:.0f}", 1),
    "weight_bytes": ("Weights", "{:.2f} GB", 1e9),
    "later_tokens_seconds": ("Four later tokens", "{:.3f} s", 1),
    "modules": ("Modules of shardload", "{:.0f}", 1),
    "answers": ("Answers", "{:,.0f}", 1),
    "tokens_per_second": ("Tokens each second", "{:,.0f}", 1),
    "reloads": ("Reloads", "{:.0f}", 1),
    "reload_seconds": ("One reload", "{:.2f} s", 1),
    "early_bytes": ("Memory in the second third", "{:,.0f} MB", 1e6),
    "late_bytes": ("In the last third", "{:,.0f} MB", 1e6),
}
_BLOCK = re.compile(r"(<!-- (table|machines)(.*?) -->\n).*?(<!-- end -->)", re.S)
_CHARTED, _BASELINE = "load, ", "plain loop"


def save(results: dict[str, Any], path: Path) -> None:
    """A reader, or a kill, never meets half a file."""
    (partial := path.with_name(f"{path.name}.partial")).write_text(
        json.dumps(results, indent=1) + "\n"
    )
    partial.replace(path)


def describe(name: str, record: dict[str, Any]) -> str:
    if "skipped" in record:
        return f"{name}: skipped; {record['skipped']}"
    lines = [f"\n{name} (took {record['took_seconds']:.0f} s)"]
    for contender, figures in record.get("results", {}).items():
        shown = (key for key in FIGURES if key in figures and key != "cpu_seconds_per_gb")
        values = (f"{key} {_shown(key, figures[key])}" for key in shown)
        lines.append(f"  {contender:27} {', '.join(values)}")
    lines += [f"  {t['contender']}: {_target(t)}" for t in record.get("targets", ())]
    lines += [f"  {who} failed: {why}" for who, why in record.get("failures", {}).items()]
    return "\n".join(lines + [f"  FAILED: {record.get('failed')}"] * ("failed" in record))


def publish(records: Records, order: Sequence[str], page: Path = PAGE) -> None:
    """Merge the cases that ran into the page's JSON, and write the page from that."""
    path = page.with_suffix(".json")
    ran = {name: r for name, r in records.items() if not r.keys() & {"skipped", "failed"}}
    merged = json.loads(path.read_text())["cases"] | ran
    published = {name: merged[name] for name in order if name in merged}
    save({"cases": published}, path)
    page.write_text(with_tables(page.read_text(), published))
    if any(name.startswith(_CHARTED) for name in ran):
        _draw(published, page.with_suffix(".svg"))


def with_tables(page: str, records: Records) -> str:
    """Fill each block between `<!-- table ... -->` or `<!-- machines -->` and `<!-- end -->`.

    A table that names no cases has all that no other table names.
    """
    named = re.findall(r'<!-- table cases="(.*?)"', page)
    others = {n: r for n, r in records.items() if not any(re.search(cases, n) for cases in named)}

    def block(match: re.Match[str]) -> str:
        attributes = dict(re.findall(r'(\w+)="(.*?)"', match[3]))
        cases = attributes.pop("cases", None)
        chosen = {n: r for n, r in records.items() if re.search(cases, n)} if cases else others
        text = _table(chosen, **attributes) if match[2] == "table" else _machines(records)
        return f"{match[1]}\n{text}\n\n{match[4]}"

    return _BLOCK.sub(block, page)


def _table(chosen: Records, figures: str, across: str = "", only: str = "") -> str:
    """A row for each contender that matches `only`, with a column for each of the `figures`.

    With `across`, a row for each case, with that figure in a column for each contender.
    """
    groups = {name.partition(", ")[0] for name in chosen}
    if not chosen:
        return "Not measured yet."
    rows = []
    for name, record in chosen.items():
        results = {who: each for who, each in record["results"].items() if re.search(only, who)}
        short = name.partition(", ")[2] if len(groups) == 1 else name.removeprefix("features, ")
        label = {"Case": short or name} if len(chosen) > 1 or across else {}
        if across:
            cells = {who: _shown(across, each.get(across)) for who, each in results.items()}
            rows.append(label | cells | _cells(figures, record, record["targets"]))
        for who, each in {} if across else results.items():
            targets = [target for target in record["targets"] if target["contender"] == who]
            if any((cells := _cells(figures, record | each, targets)).values()):
                rows.append(label | {"Contender": who} | cells)
                label, record = dict.fromkeys(label, ""), record | {"file_bytes": None}
    last = list(_cells(figures, {}, []))
    headings = [h for h in _distinct(h for row in rows for h in row) if h not in last] + last
    headings = [heading for heading in headings if any(row.get(heading) for row in rows)]
    lines = [headings, ["---"] * len(headings), *([r.get(h, "") for h in headings] for r in rows)]
    commits = ", ".join(_distinct(record["commit"] for record in chosen.values()))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + f"\n\nMeasured at {commits}."


def _cells(figures: str, values: dict[str, Any], targets: list[dict[str, Any]]) -> dict[str, str]:
    keys = figures.split()
    cells = {FIGURES[key][0]: _shown(key, values.get(key)) for key in keys if key != "targets"}
    return cells | ({"Targets": "; ".join(map(_target, targets))} if "targets" in keys else {})


def _shown(figure: str, value: float | None) -> str:
    _, form, unit = FIGURES[figure]
    return "" if value is None else form.format(value / unit)


def _target(target: dict[str, Any]) -> str:
    figure, reference = target["figure"], target.get("reference")

    def shown(value: float, form: str) -> str:
        return format(value, form) if reference else _shown(figure, value)

    text = shown(target["value"], "#.3g").rstrip(".") + (f" of {reference}" if reference else "")
    if reference and figure not in ("seconds", "rate"):
        text = f"{FIGURES[figure][0]}: {text}"
    bounds = [
        f"{side.replace('_', ' ')} {shown(target[side], '.3g')}"
        for side in ("at_most", "at_least")
        if side in target
    ]
    return f"{text} ({', '.join(bounds + ['missed'] * (not target['met']))})" if bounds else text


def _machines(records: Records) -> str:
    form = "- {cores} cores of {cpu}, {memory_gb} GB of memory, Linux {kernel}, torch {torch}"
    machines = (record["machine"] for record in records.values())
    return "\n".join(
        _distinct(form.format(**m) + (f", {m['gpu']}" if "gpu" in m else "") for m in machines)
    )


def _distinct(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))


def _draw(records: Records, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    cases = {
        name.removeprefix(_CHARTED): record
        for name, record in records.items()
        if name.startswith(_CHARTED)
    }
    points: dict[str, list[tuple[float, int]]] = {}
    for row, record in enumerate(cases.values()):
        for name, figures in record["results"].items():
            if name not in (_BASELINE, "memcpy", "direct read"):
                speed = record["results"][_BASELINE]["seconds"] / figures["seconds"]
                points.setdefault(name, []).append((speed, row))
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardload"})
    figure = Figure(figsize=(8.5, 1.4 + 0.32 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for (name, each), marker in zip(points.items(), "osv^Dx+*", strict=False):
        size = 70 if name == "shardload" else 25
        axes.scatter(*zip(*each, strict=True), size, marker=marker, label=name, zorder=2)
    axes.axvline(1, color="grey", label=_BASELINE)
    axes.set_yticks(range(len(cases)), list(cases))
    axes.invert_yaxis()
    axes.set_xlim(left=0)
    axes.set_xlabel("Times the speed of the plain safetensors loop")
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None})
