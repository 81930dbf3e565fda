import os
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

import safety_sb3 as s3


def test_the_built_ins_come_through_the_entry_point():
    assert entry_points(group="safety_sb3")["builtin"].value == "safety_sb3.registry.builtin"
    assert s3.list_learners() == sorted(
        name for name in s3.__all__ if name[-2:] in ("1P", "2P") and "Abstract" not in name
    )


def test_lookup(prefix, algorithm):
    assert s3.get_learner(f"{prefix}{algorithm}1P") is getattr(s3, f"{prefix}{algorithm}1P")


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(s3.ContractError, match="Did you mean 'SafetyPPO1P'"):
        s3.get_learner("safetyppo1p")


def with_plugin(folder, name, code):
    """Run `code` in a process in which a distribution offers a learner."""
    (folder / "mine-1.0.dist-info").mkdir()
    (folder / "mine-1.0.dist-info" / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (folder / "mine-1.0.dist-info" / "entry_points.txt").write_text("[safety_sb3]\nmine = mine\n")
    (folder / "mine.py").write_text(
        "import safety_sb3 as s3\n"
        "class Mine: pass\n"
        "@s3.hookimpl\n"
        f"def safety_sb3_learners(): return [s3.LearnerSpec({name!r}, 'mine:Mine')]\n"
    )
    command = [sys.executable, "-c", f"import sys, safety_sb3 as s3; {code}"]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": str(folder)}, capture_output=True, text=True)


def test_a_plugins_learner_is_found_and_listing_imports_no_torch(tmp_path):
    code = (
        "print('SafetyMine1P' in s3.list_learners(), s3.get_learner('SafetyMine1P').__name__, 'torch' in sys.modules)"
    )
    assert with_plugin(tmp_path, "SafetyMine1P", code).stdout.split() == ["True", "Mine", "False"]


def test_a_plugin_cannot_take_a_name_over(tmp_path):
    assert "are registered as SafetyPPO1P" in with_plugin(tmp_path, "SafetyPPO1P", "s3.list_learners()").stderr
