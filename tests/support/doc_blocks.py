"""Runs the Python examples of a page under docs/, as they are printed."""

import contextlib
import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"

_HEADING_OR_FENCE = re.compile(r"^#+ ([^\n]+)$|^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def doc_blocks(page, heading, language="python"):
    """The fenced blocks between `heading` and the next one, each with the line it starts on."""
    text = (DOCS / page).read_text()
    blocks, current = [], None
    for found in _HEADING_OR_FENCE.finditer(text):
        if found[1]:
            current = found[1].strip()
        elif current == heading and found[2] == language:
            blocks.append((text.count("\n", 0, found.start(3)), found[3]))
    assert blocks, f"docs/{page} has no {language} block under {heading!r}"
    return blocks


def run_doc(page, heading, cwd=".", **names):
    """Run a section's blocks in the folder `cwd`, given `names`. Returns their variables."""
    with contextlib.chdir(cwd):
        for line, code in doc_blocks(page, heading):
            # The blank lines make a traceback point into the page.
            exec(compile("\n" * line + code, str(DOCS / page), "exec"), names)
    return names
