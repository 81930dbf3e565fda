"""The code of every page runs, shortened through public arguments alone, and leaves the result that it should."""

import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import safety_sb3 as s3
from safety_sb3.cli import app
from tests.test_docs import PAGES, ROOT

# A block with a title is a file. Those of the example plugin are installed by tests/registry/test_discovery.py.
BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^safety-sb3 (?!demo)(.*)", re.MULTILINE)
BLOCKS = {str(page.relative_to(ROOT)): BLOCK.findall(page.read_text()) for page in PAGES}
CODE = {
    page: blocks
    for page, blocks in BLOCKS.items()
    if any(language == "python" or (language == "sh" and COMMAND.search(text)) for language, _, text in blocks)
}

STEPS = 1280
# So little training certifies nothing over a whole episode.
PROOF = {"epsilon": 0.3, "confidence": 0.9, "horizon": 1, "n_episodes": 64}
KEYWORDS = {
    "protect": {"effort": 0.01, "epsilon": 0.3, "confidence": 0.9, "horizon": 3, "budget": 12_000},
    "certify": PROOF,
    "refine": {"effort": 0.003, "max_ep_steps": 10},
    "best_response_attack": {"steps": STEPS},
    "evaluate": {"n_episodes": 4},
    "CumulativeGuardedSAC1P": {"train_freq": 256},
    "Grid": {"shape": (15, 15, 12)},
    "train": {"overrides": [f"steps={STEPS}", "evaluation.episodes=4"]},
}
OPTIONS = {
    "train": f"steps={STEPS} evaluation.episodes=4",
    "logs collect": "--steps 600",
    "refine": "--effort 0.003",
    "certify": "--epsilon 0.3 --confidence 0.9 --horizon 1 --episodes 64",
    "protect": " ".join(f"{name}={value}" for name, value in KEYWORDS["protect"].items()),
}


class Shorter(ast.NodeTransformer):
    def visit_Call(self, call):
        self.generic_visit(call)
        name = getattr(call.func, "attr", None)
        if name == "learn":
            call.args[0] = ast.Constant(STEPS)
        if name in ("train", "evaluate"):
            del call.args[2:]
        given = KEYWORDS.get(name, {})
        if name == "protect" and len(call.args) == 2 and len(call.keywords) == 1:
            # These have 256 copies of their env.
            given = given | {"budget": 100_000, "effort": 0.03, "epsilon": 0.5}
        call.keywords = [one for one in call.keywords if one.arg not in given]
        call.keywords += [ast.keyword(key, ast.parse(repr(value), mode="eval").body) for key, value in given.items()]
        return call


def run_commands(block):
    for words in (shlex.split(line, comments=True) for line in COMMAND.findall(block.replace("\\\n", " "))):
        result = CliRunner().invoke(app, words + OPTIONS.get(words[0], OPTIONS.get(" ".join(words[:2]), "")).split())
        assert result.exit_code == 0, (words, result.output)
    if block.startswith("cc "):
        subprocess.run(["sh", "-ec", block], check=True)


def holds(file, text):
    return text in Path(file).read_text()


# For each page, what must be true of its variables and its files.
RESULTS = {
    "README.md": "shield.is_certified and abs(action[0]) <= 1 and model.num_timesteps == STEPS",
    "docs/behind-a-filter.md": "shield.is_certified and action.shape == (6,) and runner.num_timesteps == STEPS",
    "docs/certificates.md": "shield.certificate == certificate and shield.threshold == certificate.threshold",
    "docs/changing.md": "shield.parameters == {'wall': (0.4, 0.9)} and crowd.is_certified",
    "docs/controllers.md": "shield.is_certified and careful([[0, 0], [0.5, 0.95]], [1, 1])[1].tolist() == [0, 1]",
    "docs/deploy.md": "holds('shield/shield.h', 'SHIELD_OBS_SIZE 6') and Path('self_test').exists()",
    "docs/environments.md": "not s3.check_env(ledges) + s3.check_env(Ledges(64)) and fenced.margin_names == ('fence',)",
    "docs/evaluation.md": "report.n_episodes == 4 and truth.value([0, 0, 0.0]) > 0 and Path('value.png').exists()",
    "docs/examples.md": "all(one.is_certified for one in (walking, shield, seeing)) and ahead.commit == 7",
    "docs/filters.md": "decision.cause[1] == 'bad input' and limited.is_certified and abs(safe_action) <= 1",
    "docs/games.md": "report.n_episodes == 4 and abs(model.predict_disturbance(obs)) <= 0.5",
    "docs/hardware.md": "np.float32(0.03) in state[0]",
    "docs/learners.md": "model.num_timesteps == 2 * STEPS and robust.actor.mu.weight.requires_grad",
    "docs/logs.md": "Path('replay.png').exists() and len(Path('plant.csv').read_text().splitlines()) > 1200",
    "docs/plugins.md": "model.mode == 'wary' and 'WaryPPO1P' not in s3.list_learners()",
    "docs/protect.md": "holds('report.html', 'data:image/png') and s3.load_filter('runs/car').is_certified",
    "docs/recipes.md": "run.metrics()['episode/task_reward'][-1] < 0",
    "docs/refine.md": "'false safe' in str(model.refinement)",
    "docs/runs.md": "s3.load_filter('runs/cart').kind == 'BarrierFilter' and any(Path('runs/cart').glob('*.onnx'))",
    "docs/targets.md": "action.shape == (1,) and both.second.mode == 'reach-avoid' and model.replay_buffer.size() > 0",
    "docs/tutorial.md": "proof.epsilon == 0.02 and holds('flight.txt', 'highest') and report.task_return > 0",
    "docs/zoo.md": "model.act_on_quantile == 0.1 and np.isfinite(model.value([0.5, 0.8], quantile=0.05))",
    "plugins/safety-sb3-contrib/README.md": "model.num_timesteps >= STEPS",
    "plugins/safety-sb3-lipschitz/README.md": "model.learning_mode.strict",
    "plugins/safety-sb3-tasks/README.md": "type(s3.load('runs/crane/model.zip')) is s3.TwoStageController",
    "plugins/safety-sb3-zoo/README.md": "np.isfinite(model.value([0.5, 0.8], quantile=0.05))",
}


@pytest.mark.parametrize("page", CODE)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, title, block in CODE[page]:
        if title and "/" not in title:
            Path(title).write_text(block)
        elif language == "python" and not title:
            exec(ast.unparse(Shorter().visit(ast.parse(block))), names)
        elif language == "sh":
            run_commands(block)
    assert eval(RESULTS[page], {"s3": s3, "np": np, "Path": Path, "holds": holds, "STEPS": STEPS} | names)


def test_a_command_that_fails_is_noticed():
    with pytest.raises(AssertionError, match="no-such-recipe"):
        run_commands("safety-sb3 list\nsafety-sb3 train \\\n  no-such-recipe --out run\n")
