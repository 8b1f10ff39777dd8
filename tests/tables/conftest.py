import pytest

from tests.support.server import folder_of
from tests.support.tables import ECHO, ROW


@pytest.fixture
def here(tmp_path, monkeypatch):
    """The working folder, with echo.onnx and row.onnx."""
    monkeypatch.chdir(tmp_path)
    return folder_of(tmp_path, echo=ECHO, row=ROW)
