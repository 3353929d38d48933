"""Runs the examples in the docstrings, the README and the docs."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jmoe

ROOT = Path(__file__).parent.parent
MODULES = [module.name for module in pkgutil.walk_packages(jmoe.__path__, "jmoe.")]
DOCSTRINGS = [
    docstring
    for name in MODULES
    for docstring in doctest.DocTestFinder().find(
        importlib.import_module(name), globs={"jax": jax, "jnp": jnp, "nnx": nnx, "jmoe": jmoe}
    )
    if docstring.examples
]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize("docstring", DOCSTRINGS, ids=lambda docstring: docstring.name)
def test_docstring(docstring):
    assert doctest.DocTestRunner().run(docstring).failed == 0


@pytest.mark.parametrize("page", PAGES)
def test_page(page):
    """A page's blocks run in order, in one namespace, and hold their own assertions."""
    namespace = {}
    for number, block in enumerate(PAGES[page], 1):
        exec(compile(block, f"{page}, block {number}", "exec"), namespace)


def test_every_function_is_exported():
    assert set(jmoe.ops.__all__) | set(jmoe.modules.__all__) <= set(jmoe.__all__)
