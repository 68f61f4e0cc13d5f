"""docs/reference/models.md, whose tables are the sweep's result."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import transformers

from shrunk_models import CLASS_NAMES

PAGE = Path(__file__).parents[3] / "docs/reference/models.md"
MARK = "<!-- The rest is written by: make test-models ARGS=--write -->"
PASSES, WITH_IMAGE = "passes", "passes, with an image"
NOT_SHRUNK, REFUSED, RAISES, WRONG = "not shrunk", "refused", "raises", "WRONG"
NEEDS_PACKAGE = "missing a package"
FEWEST_PASSES = {"causal": 160, "image-text": 50}
_HEADINGS = {"causal": "## Causal models", "image-text": "## Image-text models"}
_STAMP = f"These results are from transformers {transformers.__version__}."


class Row(NamedTuple):
    result: str
    split: str = ""
    gathered: str = ""
    whole: str = ""

    @classmethod
    def passed(cls, with_image, report):
        shares = (f"{size / report.bytes_held:.0%}" for size in report.bytes_by_split.values())
        return cls(WITH_IMAGE if with_image else PASSES, *shares)


def read():
    rows = {}
    for task, heading in _HEADINGS.items():
        section = PAGE.read_text().partition(heading)[2].partition("\n## ")[0]
        for line in section.splitlines():
            if line.startswith("| `"):
                name, *cells = (cell.strip(" `") for cell in line.split("|")[1:-1])
                rows[task, name] = Row(*cells)
    return rows


def write(changed):
    rows = {key: row for key, row in (read() | changed).items() if key[1] in CLASS_NAMES[key[0]]}
    lines = [PAGE.read_text().partition(MARK)[0] + MARK, "", _STAMP, "", summary(rows)]
    for task, heading in _HEADINGS.items():
        lines += ["", heading, "", "| Model type | Result | Split | Gathered | Whole |"]
        lines.append("|---|---|---|---|---|")
        for (own, name), row in sorted(rows.items()):
            lines += [f"| `{name}` | {' | '.join(row)} |"] if own == task else []
    PAGE.write_text("\n".join(lines) + "\n")


def summary(rows):
    lines = []
    for task in CLASS_NAMES:
        counts = Counter(row.result for (own, _), row in rows.items() if own == task)
        passes = f"{_passes(rows, task)} of {counts.total()} {task} types pass"
        others = [
            f"{n} {name}" for name, n in sorted(counts.items()) if not name.startswith(PASSES)
        ]
        rest = ", ".join(others) or "none"
        lines.append(f"- {passes}, {counts[WITH_IMAGE]} also with an image. The rest: {rest}.")
    return "\n".join(lines)


def problems(rows, complete):
    found = [f"{name} is wrong" for (_, name), row in rows.items() if row.result == WRONG]
    for task, fewest in FEWEST_PASSES.items() if complete else ():
        if _passes(rows, task) < fewest:
            found.append(f"fewer than {fewest} {task} types pass")
    if _STAMP not in PAGE.read_text():  # Another release has other architectures and other plans.
        print(f"{PAGE.name} is from another release of transformers; --write updates it")
        return found
    stated = read()
    return found + [
        f"{PAGE.name} is out of date for {key[1]}: it says {stated.get(key)}, not {row}"
        for key, row in rows.items()
        # Which optional packages are installed differs between machines.
        if stated.get(key) != row and NEEDS_PACKAGE not in (*row, *stated.get(key, ()))
    ]


def _passes(rows, task):
    return sum(own == task and row.result.startswith(PASSES) for (own, _), row in rows.items())
