"""The manual's fenced blocks, and a way to follow those that are commands."""

import os
import re
import subprocess
import sys

from tests.support.graphs import ROOT

PAGES = {
    str(page.relative_to(ROOT)): page
    for pattern in ("README.md", "docs/*.md", "deploy/**/*.md", "examples/**/*.md")
    for page in sorted(ROOT.glob(pattern))
}
# As if this environment had been activated.
ACTIVATED = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def blocks(page):
    """Each one's language and text."""
    return _BLOCK.findall(PAGES[page].read_text())


def example(page, start):
    """The block that starts so. Give both as literals: test_docs.py finds its tests by them."""
    [code] = [code for _, code in blocks(page) if code.startswith(start)]
    return code


def lines(code):
    """The commands of an `sh` block."""
    return [line.partition("  #")[0].strip() for line in code.splitlines()]


def steps(code):
    """Each command of a `console` block, with what it should print."""
    parts = re.split(r"^\$ ", code.replace("\\\n", ""), flags=re.MULTILINE)[1:]
    return [part.split("\n", 1) for part in parts]


def check_step(command, expected="", *, port=None, cwd=None, **env):
    """It must print what is expected, with `...` for anything, and fail only if that says so."""
    result = subprocess.run(
        command.replace("localhost:8000", f"127.0.0.1:{port}"),
        shell=True,
        cwd=cwd,
        env=os.environ | ACTIVATED | env,
        capture_output=True,
        text=True,
        timeout=600,
    )
    printed = result.stdout + result.stderr
    pattern = ".*".join(map(re.escape, "".join(expected.split()).split("...")))
    assert re.search(pattern, "".join(printed.split())), (command, printed)
    failed = result.returncode != 0 or '"error":"' in printed
    assert failed == ("error" in expected), (command, printed)
