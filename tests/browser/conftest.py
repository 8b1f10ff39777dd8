from contextlib import ExitStack

import pytest

from tests.support.chromium import chromium
from tests.support.console import Console
from tests.support.graphs import ADD, scale
from tests.support.pipelines import COUNTER, COUNTER_STATE, chain, pipeline, step, with_settings
from tests.support.server import Server, folder_of

# It yields the items of a JSON list. At "wait" it stays until the query's file exists.
TELLER = """
import pathlib, time

from shapeserve.errors import InvalidRequest

def handle(request):
    note = pathlib.Path(request.query.get("note", "unused"))
    try:
        for item in request.json:
            if item == "refuse":
                raise InvalidRequest("not <i>that</i>", hint="ask for another")
            elif item == "wait":
                while not note.exists():
                    request.models["double"].run([[1]])
                    time.sleep(0.02)
            else:
                yield b"two\\nlines" if item == "raw" else item
    finally:
        if "note" in request.query:
            note.with_suffix(".closed").touch()
"""


def add(a, b, y, **keys):
    return {"model": "add", "inputs": {"a": a, "b": b}, "outputs": {"y": y}, **keys}


def tree():
    """Twenty steps: ten branches, their sum, and a nested pipeline."""
    steps, sums = [step("double", y=f"b{n}") for n in range(10)], [f"b{n}" for n in range(10)]
    for n in range(9):
        steps.append(add(sums.pop(0), sums.pop(0), f"sum{n}"))
        sums.append(f"sum{n}")
    return pipeline(*steps, step("twice", sums[0]))


@pytest.fixture(scope="session")
def composed(tmp_path_factory):
    """A server with pipelines, a hook that streams, and stateful models."""
    folder = folder_of(
        tmp_path_factory.mktemp("composed"), add=ADD, counter=COUNTER, hooked=COUNTER
    )
    folder_of(folder, double=scale(2), triple=scale(3))
    (folder / "teller.py").write_text(TELLER)
    (folder / "length.py").write_text("def preprocess(request):\n    return [[len(request.body)]]")
    branches = step("twice", y="left"), step("triple", y="<b>right", version=1)
    with_settings(
        folder,
        counter=COUNTER_STATE,
        hooked=f'hooks = "length.py"\n{COUNTER_STATE}',
        teller='hooks = "teller.py"',
        twice=chain("double", "double"),
        diamond=pipeline(*branches, add("left", "<b>right", "y"), outputs=["y", "left"]),
        tree=tree(),
    )
    with Server(folder) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens pages. Any logged error, policy violation or outside request then fails the test."""
    consoles = []
    with ExitStack() as contexts:

        def visit(server, expected=(), **options):
            root = server if isinstance(server, str) else str(server.base_url)
            context = contexts.enter_context(browser.new_context(**options))
            consoles.append(Console(context.new_page(), root, expected))
            return consoles[-1]

        yield visit
    assert [fault for console in consoles for fault in console.faults] == []
