"""Every docstring example and every code block of the manual runs, and says what is true."""

import doctest
import importlib
import inspect
import pkgutil
import re
import shutil
import tomllib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import ROOT

pytestmark = pytest.mark.manual

MODULES = [module.name for module in pkgutil.walk_packages(jb.__path__, "jaxbatch.")]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def check(example):
    report = []
    doctest.DocTestRunner().run(example, out=report.append, clear_globs=False)
    assert not report, "".join(report)


def skip_without_devices(code):
    if jax.device_count() < 8 and re.search(r"make_mesh\(\(\d|devices\(\)\[:\d", code):
        pytest.skip("needs several devices")


def docstring_examples():
    names = {"jb": jb, "jax": jax, "jnp": jnp, "np": np}
    for module in map(importlib.import_module, MODULES):
        yield from (t for t in doctest.DocTestFinder().find(module, globs=names) if t.examples)


@pytest.mark.parametrize("example", list(docstring_examples()), ids=lambda example: example.name)
def test_docstring(example):
    skip_without_devices("".join(each.source for each in example.examples))
    check(example)


@pytest.mark.filterwarnings("ignore:::orbax")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.stem
)
def test_page(page, tmp_path, monkeypatch):
    skip_without_devices("".join(code for _, code in BLOCK.findall(page.read_text())))
    monkeypatch.chdir(tmp_path)
    if page.stem == "recipes":
        shutil.copytree(ROOT / "tests/recipes/data", tmp_path, dirs_exist_ok=True)
    text, names = page.read_text(), {"__name__": page.stem}
    for block in BLOCK.finditer(text):
        (language, code), line = block.groups(), text.count("\n", 0, block.start(2))
        if language == "python":
            exec(compile("\n" * line + code, page, "exec"), names)
        elif language == "pycon":
            example = doctest.DocTestParser().get_doctest(code, names, page.stem, str(page), line)
            check(example)
            names = example.globs
        else:
            assert (language, page.name) == ("sh", "README.md"), "CI runs no other kind of block"


def test_the_reference_lists_exactly_the_public_names():
    text = (ROOT / "docs/api.md").read_text()
    listed = re.findall(r"^::: jaxbatch\.(\S+)\n(?! )", text, re.MULTILINE)
    public = set(jb.__all__) - {"compat", "datasets", "images", "samplers"}
    for module in "compat", "datasets", "images", "samplers":
        public |= {f"{module}.{name}" for name in getattr(jb, module).__all__ if name not in public}
    assert sorted(listed) == sorted(public)


def test_the_reference_shows_true_signatures():
    shown = re.findall(r"^- `(\w+)\((.*)\)`$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert shown
    for name, arguments in shown:
        parameters = inspect.signature(getattr(jb, name)).parameters.values()
        positional = [each.name for each in parameters if each.kind != each.KEYWORD_ONLY]
        keywords = [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]
        assert arguments.split(", ") == [*positional, "*", *keywords]


def test_every_command_that_installs_extras_works_in_a_clone():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for page in PAGES:
        for project, names in re.findall(r'install[^"`\n]* "(\S*?)\[(\S+)\]"', page.read_text()):
            assert project == "." and set(names.split(",")) <= set(extras), page
