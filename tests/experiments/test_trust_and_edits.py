"""A run folder is changed behind the library's back: by a stranger, an editor or a spreadsheet."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from stable_baselines3.common import save_util
from typer.testing import CliRunner

import safety_sb3 as s3
from safety_sb3.cli import app
from safety_sb3.files import archive
from tests.experiments.plants import COUNTER, PPO, ROOT, SAC
from tests.experiments.test_runs import STEPS, assert_one_history, crashed
from tests.toys import CAR


def rate(progress):
    return 1e-3 * (1 + progress)


WITH_CODE = PPO | {"hyperparameters": PPO["hyperparameters"] | {"learning_rate": f"{__name__}:rate"}}
WITH_CODE |= {"python_path": [str(ROOT)]}


@pytest.fixture
def unpickled(monkeypatch):
    calls, loads = [], save_util.cloudpickle.loads
    monkeypatch.setattr(save_util.cloudpickle, "loads", lambda data: calls.append(1) or loads(data))
    return calls


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    return crashed(PPO, tmp_path_factory.mktemp("run")).path


@pytest.fixture
def folder(interrupted, tmp_path):
    return shutil.copytree(interrupted, tmp_path / "run")


def edit(folder, old, new):
    text = (folder / "recipe.yaml").read_text()
    assert old in text
    (folder / "recipe.yaml").write_text(text.replace(old, new))


def test_only_the_caller_lets_a_model_be_unpickled(tmp_path, unpickled, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    s3.train(WITH_CODE, tmp_path, {"steps": 128})
    edit(tmp_path, str(ROOT), str(tmp_path))
    with pytest.raises(s3.ContractError, match=r"learning_rate.*trusted=True"):
        s3.Run(tmp_path).model()
    for target in (tmp_path, tmp_path / "model.zip"):
        assert "--trusted" in CliRunner().invoke(app, ["export", str(target)]).stderr
    assert not unpickled
    assert str(tmp_path) not in sys.path
    assert s3.Run(tmp_path).model(trusted=True).lr_schedule(1) == 2e-3
    assert unpickled


def test_a_run_with_code_goes_on_from_its_recipe_without_pickle(tmp_path, unpickled):
    run = s3.resume(crashed(WITH_CODE, tmp_path).path)
    assert (run.finished, unpickled) == (True, [])
    assert run.metrics()["train/learning_rate"][-1] == pytest.approx(1e-3)


def test_two_stages_with_code_are_joined_without_pickle(tmp_path, unpickled, monkeypatch):
    monkeypatch.setattr("safety_sb3.handover._UPDATES", 1)
    stages = {
        "goal": "reach-always-avoid",
        "first": {"learner": "SafetyPPO1P"},
        "second": {"learner": "ReachAvoidPPO1P"},
    }
    run = s3.train(WITH_CODE, tmp_path, {"learner": None, "stages": stages, "env": CAR, "steps": 256})
    assert (run.finished, unpickled) == (True, [])
    assert run.model(trusted=True).second.lr_schedule(1) == 2e-3


def test_a_keyword_on_the_command_line_is_read_as_in_a_recipe(interrupted):
    def evaluated(keyword):
        return CliRunner().invoke(app, ["evaluate", str(interrupted), "--episodes", "2", "--env-kwarg", keyword])

    assert evaluated("discrete='false'").exit_code == 0
    assert "thousands separator" in evaluated("max_episode_steps=2.000").stderr
    checked = CliRunner().invoke(app, ["check-env", str(interrupted), "--env-kwarg", "max_episode_steps=2.000"])
    assert "thousands separator" in checked.stderr


def test_resuming_opens_the_checkpoint_once(folder, monkeypatch):
    opened, locate = [], archive.locate
    monkeypatch.setattr(archive, "locate", lambda file: opened.append(file.name) or locate(file))
    s3.resume(folder)
    # The finished model is opened to diagnose it.
    assert opened == ["step_0000000512.zip", "model.zip"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("n_epochs: 1", "n_epochs: 2", "n_epochs from 1 to 2"), ("SafetyPPO", "CumulativePPO", "learner from")],
)
def test_an_edit_that_the_checkpoint_would_ignore_is_refused(folder, old, new, message):
    edit(folder, old, new)
    with pytest.raises(s3.ContractError, match=message):
        s3.resume(folder)
    edit(folder, new, old)
    assert_one_history(s3.resume(folder))


def test_two_stages_keep_one_env(tmp_path):
    stages = {
        "goal": "reach-always-avoid",
        "first": {"learner": "SafetyPPO1P"},
        "second": {"learner": "ReachAvoidPPO1P"},
    }
    crashed(PPO | {"learner": None, "stages": stages, "env": CAR}, tmp_path)
    edit(tmp_path, "max_episode_steps: 20", "max_episode_steps: 30")
    with pytest.raises(s3.ContractError, match="max_episode_steps from 20 to 30"):
        s3.resume(tmp_path)


def test_an_edit_that_holds_from_now_on_is_pointed_out(folder, recwarn):
    edit(folder, "checkpoint_every: 256", "checkpoint_every: 128")
    edit(folder, "steps: 1024", "steps: 768")
    run = s3.resume(folder)
    assert [path.stem[-3:] for path in run.checkpoints] == ["256", "512", "640", "768"]
    edit(folder, "steps: 768", "steps: 2048")
    assert s3.resume(folder).steps == 768
    first, second = (str(warning.message) for warning in recwarn)
    assert "(steps from 1024 to 768). That holds from step 512" in first
    assert "(steps from 768 to 2048), but the run has finished" in second


def test_a_run_without_a_record_of_its_recipe_is_compared_with_its_checkpoint(folder):
    state = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps({key: state[key] for key in state.keys() - {"recipe"}}))
    edit(folder, "n_epochs: 1", "n_epochs: 2")
    with pytest.raises(s3.ContractError, match="keeps n_epochs=1"):
        s3.resume(folder)
    edit(folder, "n_epochs: 2", "n_epochs: 1")
    assert_one_history(s3.resume(folder))


def test_an_edited_env_takes_neither_the_transitions_nor_the_best_score_of_the_earlier_one(tmp_path, monkeypatch):
    crashed(COUNTER | {key: SAC[key] for key in ("learner", "hyperparameters")} | {"env_kwargs": {"g": 1}}, tmp_path)
    edit(tmp_path, "g: 1\n", "g: -1\n")
    sizes, sample = [], s3.ReachAvoidReplayBuffer.sample
    monkeypatch.setattr(
        s3.ReachAvoidReplayBuffer, "sample", lambda self, *a, **k: sizes.append(self.n_usable) or sample(self, *a, **k)
    )
    with pytest.warns(UserWarning, match="g from 1 to -1|no replay buffer"):
        run = s3.resume(tmp_path)
    assert max(sizes) <= run.steps - 512
    assert run.model(best=True).num_timesteps > 640


def test_a_run_is_refused_an_env_whose_file_has_changed(tmp_path):
    (file := tmp_path / "plant.txt").write_text("as it was")
    recipe = COUNTER | {"env_kwargs": {"unless": str(file)}}
    run, unchecked = crashed(recipe, tmp_path / "run"), crashed(recipe | {"file_hashes": {}}, tmp_path / "unchecked")
    file.write_text("another")
    for use in (run.make_env, lambda: run.make_env(2), lambda: s3.resume(run.path)):
        with pytest.raises(s3.ContractError, match=r"plant\.txt has changed"):
            use()
    assert_one_history(s3.resume(unchecked.path))
    file.write_text("as it was")
    assert_one_history(s3.resume(run.path))


def test_a_table_that_a_spreadsheet_holds_open_stops_nothing_and_loses_nothing(folder, monkeypatch):
    replace = Path.replace

    def as_on_windows(path, target):
        if Path(target).name == "metrics.csv":
            raise PermissionError(13, "Access is denied")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", as_on_windows)
        with pytest.warns(UserWarning, match="open in a spreadsheet") as caught:
            run = s3.resume(folder, time_budget=1e-9)
    assert (len(caught), run.metrics()[STEPS][-1]) == (1, 516)
    assert_one_history(s3.resume(folder))
    assert [path.name for path in folder.glob("*.csv")] == ["metrics.csv"]


def test_a_name_stays_text_in_a_command_and_in_a_plot(interrupted, tmp_path):
    folder = shutil.copytree(interrupted, tmp_path / 'a "$(b)" `c`')
    with pytest.raises(s3.ContractError) as caught:
        s3.train(PPO, folder)
    assert str(caught.value).endswith(f"safety-sb3 resume {shlex.quote(str(folder))}")
    edit(folder, "max_episode_steps: 20", "cost: $a_$")
    s3.plot_runs([interrupted, folder]).draw_without_rendering()


def test_a_recipes_filter_is_the_one_beside_it_and_may_not_change(tmp_path, monkeypatch):
    model = s3.make_learner(s3.load_recipe(SAC)).learn(96)
    s3.ValueFilter(model, 0.1).save(tmp_path / "cart.filter")
    recipe = SAC | {"steps": 64, "wrappers": [{"with_filter": {"shield": "cart.filter", "reward": "margin"}}]}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    monkeypatch.chdir(tmp_path.parent)
    run = s3.train(tmp_path / "recipe.yaml", tmp_path / "run")
    s3.ValueFilter(model, 0.2).save(tmp_path / "cart.filter")
    with pytest.raises(s3.ContractError, match=r"cart\.filter has changed"):
        run.make_env()


def test_a_recipe_for_protect_cannot_trust_its_own_driver(tmp_path):
    (tmp_path / "recipe.yaml").write_text(json.dumps({"env": CAR, "driver": "random", "trusted": True}))
    result = CliRunner().invoke(app, ["protect", str(tmp_path / "recipe.yaml"), "--out", str(tmp_path / "out")])
    assert "unknown key 'trusted'" in " ".join(f"{result.output} {result.exception}".split())
