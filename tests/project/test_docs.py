"""Each page's `python` and `console` blocks run in order, in a copy of the shipped files.

A block that needs more than that, and one in any other language, must be taken by a test of its
own, in any suite, through `tests.support.manual.example`.
"""

import ast
import re
import shutil

import pytest

from shapeserve import Settings, errors
from tests.support.graphs import ROOT
from tests.support.manual import PAGES, blocks, check_step, example, steps

CALL = re.compile(r"""\bexample\(("[\w/.-]+\.md", (?:"[^"]+"|'[^']+'))\)""")
TAKEN = [
    ast.literal_eval(arguments)
    for file in ROOT.glob("tests/**/test_*.py")
    for arguments in CALL.findall(file.read_text())
]


def left_to_run(page):
    taken = [example(page, start) for name, start in TAKEN if name == page]
    return [(kind, code) for kind, code in blocks(page) if code not in taken and kind != "mermaid"]


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_work(page, serve, tmp_path, monkeypatch):
    for folder in ("models", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns(".*"))
    monkeypatch.chdir(tmp_path)
    if "Bearer $SHAPESERVE_ADMIN_KEY" in PAGES[page].read_text():
        monkeypatch.setenv("SHAPESERVE_ADMIN_KEY", "key")
    left, names = left_to_run(page), {}
    port = serve("models").port if any("localhost:8000" in code for _, code in left) else None

    for kind, code in left:
        assert kind in ("python", "console"), f"no test takes this `{kind}` block:\n{code}"
        if kind == "python":
            exec(code.replace("localhost:8000", f"127.0.0.1:{port}"), names)
        else:
            for step in steps(code):
                check_step(*step, port=port)


def test_every_setting_and_error_code_is_documented():
    settings, api = ((ROOT / f"docs/{name}.md").read_text() for name in ("settings", "http-api"))
    flags = {f"--{name.replace('_', '-')}" for name in Settings.model_fields} - {"--path"}

    assert set(re.findall(r"^\| `(--[\w-]+)`", settings, re.MULTILINE)) == flags
    assert [n for n in errors.__all__ if f"`{getattr(errors, n).code}`" not in api] == []


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], target
