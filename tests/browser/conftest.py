from contextlib import ExitStack

import pytest

from tests.support.chromium import chromium
from tests.support.console import Console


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
