import os

import pytest
from support import ROOT


@pytest.fixture(autouse=True)
def scripts_import_from_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
