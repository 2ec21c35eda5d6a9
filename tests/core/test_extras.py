"""The command that an error gives for a missing extra."""

import re
import shlex
import sys
import tomllib

import pytest

from jaxbatch._core.extras import PACKAGES, require
from tests.helpers import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def packages_of(extra):
    for requirement in EXTRAS[extra]:
        inner = re.fullmatch(r"jaxbatch\[(\w+)\]", requirement)
        yield from packages_of(inner[1]) if inner else [requirement.partition(";")[0]]


@pytest.mark.parametrize("extra", PACKAGES)
def test_the_command_installs_what_the_extra_does(extra, monkeypatch):
    monkeypatch.setitem(sys.modules, "absent", None)
    with pytest.raises(ImportError, match="absent") as caught:
        require("absent", "A feature", extra)
    command = shlex.split(str(caught.value).partition("with: ")[2])
    assert command == ["pip", "install", *packages_of(extra)]


def test_every_extra_that_the_package_asks_for_has_a_command():
    source = "".join(path.read_text() for path in (ROOT / "jaxbatch").rglob("*.py"))
    assert set(re.findall(r'\brequire\([^()]*"(\w+)",?\s*\)', source)) == set(PACKAGES)
