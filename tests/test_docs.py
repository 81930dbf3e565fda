"""The README's and the docs' code runs, and the reference is complete."""

import inspect
import re
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
from stable_baselines3.common.base_class import BaseAlgorithm

import safety_sb3 as s3
from safety_sb3.engine.collection import Collector
from safety_sb3.verify import certification
from safety_sb3.verify.thresholds import Goal

ROOT = Path(__file__).parents[1]
# A block with a title is a file of the example plugin, which tests/registry/test_discovery.py installs.
CODE = {
    str(page.relative_to(ROOT)): blocks
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("plugins/*/README.md")))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", CODE)
def test_the_code_runs(page, tmp_path, monkeypatch):
    setup_learn = Collector._setup_learn
    monkeypatch.setattr(
        Collector, "_setup_learn", lambda model, steps, *rest: setup_learn(model, min(steps, 1200), *rest)
    )
    # So little training certifies nothing over a whole episode.
    monkeypatch.setattr(s3, "certify", partial(s3.certify, horizon=1), raising=False)
    monkeypatch.setattr(certification, "_goal", lambda *_, **__: Goal(0.2, 0.1, 200))
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in CODE[page]:
        exec(block, names)
    assert isinstance(names["model"], BaseAlgorithm) if "model" in names else names["s3"] is s3


def is_ours(cls, name):
    """Whether a method is public, and not an override that its base class describes."""
    return name[0] != "_" and not any(name in vars(base) for base in cls.__mro__[1:])


@pytest.mark.parametrize("name", s3.__all__)
def test_every_public_name_is_in_the_reference_with_its_parameters(name):
    reference = "".join(page.read_text() for page in (ROOT / "docs" / "reference").glob("*.md"))
    assert re.search(rf"::: safety_sb3\.[\w.]+\.{name}\n", reference)
    assert name in import_module(f"safety_sb3.{s3._HOMES[name]}").__all__
    public = getattr(s3, name)
    if inspect.isclass(public):
        functions = [
            (f, f.__doc__) for key, f in vars(public).items() if inspect.isfunction(f) and is_ours(public, key)
        ]
        functions += [(vars(public)["__init__"], public.__doc__)] if "__init__" in vars(public) else []
    else:
        functions = [(public, public.__doc__)] if inspect.isfunction(public) else []
    for function, docstring in functions:
        for parameter in inspect.signature(function).parameters.keys() - {"self"}:
            assert f"{parameter}:" in docstring, (function, parameter)
