"""Each page's `python` and `console` blocks run in order, in a copy of the shipped files.

In a `console` block, what follows a command must appear in its output, with `...` for anything.
A block right after an HTML comment that starts with "not run" is left out. The `sh` blocks install
the product or start a server: their flags are checked here, and test_packaging.py does the like.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from shapeserve import Settings, errors
from shapeserve.cluster.ray_settings import RaySettings
from shapeserve.serving.model_config import ModelConfig
from tests.support.graphs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run.*\n)?```(\w*)\n((?s:.*?))```")


def blocks(page):
    found = BLOCK.findall(page.read_text())
    return [
        (kind, code) for skip, kind, code in found if kind in ("python", "console") and not skip
    ]


def squeezed(text):
    return "".join(text.split())


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_the_examples_work(page, serve, tmp_path, monkeypatch):
    for folder in ("models", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns(".*"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    if "Bearer $SHAPESERVE_ADMIN_KEY" in page.read_text():
        monkeypatch.setenv("SHAPESERVE_ADMIN_KEY", "key")
    needs_server = any("localhost:8000" in code for _, code in blocks(page))
    address = f"127.0.0.1:{serve('models').port}" if needs_server else ""
    names = {}

    for kind, code in blocks(page):
        code = code.replace("localhost:8000", address)
        if kind == "python":
            exec(code, names)
            continue
        for step in re.split(r"^\$ ", code.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            command, _, expected = step.partition("\n")
            result = subprocess.run(
                command, shell=True, capture_output=True, text=True, timeout=120
            )
            printed = result.stdout + result.stderr
            pattern = ".*".join(map(re.escape, squeezed(expected).split("...")))
            assert re.search(pattern, squeezed(printed)), (command, printed)
            failed = result.returncode != 0 or '"error":"' in printed
            assert failed == ("error" in expected), (command, printed)


def test_every_setting_and_error_code_is_documented():
    settings, api = ((ROOT / f"docs/{name}.md").read_text() for name in ("settings", "http-api"))
    flags = {f"--{name.replace('_', '-')}" for name in Settings.model_fields} - {"--path"}

    assert set(re.findall(r"^\| `(--[\w-]+)`", settings, re.MULTILINE)) == flags
    assert [n for n in errors.__all__ if f"`{getattr(errors, n).code}`" not in api] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], target


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_settings_examples_are_accepted(page):
    for _, kind, code in BLOCK.findall(page.read_text()):
        if kind == "toml":
            assert ModelConfig.model_validate(tomllib.loads(code)).model_fields_set
        if kind == "sh":
            for line in re.findall(r"^shapeserve serve .*", code, re.MULTILINE):
                options = re.findall(r"--([\w-]+)", line.partition("#")[0])
                known = {*Settings.model_fields, *RaySettings.model_fields}
                assert {option.replace("-", "_") for option in options} <= known, line
