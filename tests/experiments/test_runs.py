import errno
import os
import shutil
import signal
import time

import numpy as np
import pytest
from scipy import stats
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import safety_sb3 as s3
from safety_sb3.experiments import building, run as run_module
from tests.experiments import plants
from tests.experiments.plants import COUNTER, PPO, SAC, command, wait_for
from tests.toys import same_weights

STEPS, SECONDS = "time/total_timesteps", "time/training_seconds"


class CrashError(Exception):
    pass


def crashed(recipe, folder, at=600):
    def watch(row):
        if row[STEPS] >= at:
            raise CrashError

    with pytest.raises(CrashError):
        s3.train(recipe, folder, {"evaluation.every": 128}, watch=watch)
    return s3.Run(folder)


def assert_one_history(run):
    metrics = run.metrics()
    steps, seconds = metrics[STEPS], metrics[SECONDS]
    assert run.finished
    assert (np.diff(steps) > 0).all()
    assert (np.diff(seconds) >= 0).all()
    assert 0 <= steps[-1] - run.recipe.steps < 128
    assert run.model().num_timesteps == run.steps == steps[-1]
    (file,) = (run.path / "tensorboard").iterdir()
    events = LegacyEventFileLoader(str(file)).Load()
    assert [e.step for e in events for value in e.summary.value if value.tag == SECONDS] == steps.tolist()
    assert not list(run.path.rglob("*.partial"))


@pytest.mark.parametrize("recipe", [PPO, SAC, PPO | {"tensor": False}], ids=["PPO", "SAC", "numpy"])
def test_a_drawn_seed_is_recorded_and_gives_the_same_weights_again(tmp_path, recipe):
    first = s3.train(recipe | {"seed": None}, tmp_path / "with a space")
    again, other = s3.train(first.path / "recipe.yaml", tmp_path / "again"), s3.train(recipe, tmp_path / "other")
    assert again.recipe.seed == first.recipe.seed != other.recipe.seed == 1
    assert same_weights(first.model(), again.model())
    assert not same_weights(first.model(), other.model())
    assert {"safety-sb3", "torch", "stable-baselines3", "python"} <= first.recipe.versions.keys()
    assert [s3.load(path).num_timesteps for path in first.checkpoints] == [256, 512, 768, first.steps]
    assert_one_history(first)


def test_keeping_a_folder_does_not_change_what_is_learned(tmp_path):
    assert same_weights(s3.train(SAC, tmp_path).model(), s3.make_learner(SAC).learn(1024))


def test_the_best_model_is_that_of_the_best_evaluation(tmp_path):
    run = s3.train(SAC, tmp_path, {"evaluation.episodes": 200})
    rates, steps = run.metrics()["eval/success_rate"], run.metrics()[STEPS]
    assert run.model(best=True).num_timesteps == steps[rates == np.nanmax(rates)][-1]


def test_nothing_is_overwritten_and_a_bad_recipe_leaves_nothing(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(s3.ContractError, match="never overwritten"):
            s3.train(PPO, out)
    with pytest.raises(s3.ContractError, match="not a discount"):
        s3.train(PPO, tmp_path / "new", ["hyperparameters.gamma=2"])
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    s3.load_recipe(PPO).save(tmp_path / "recipe.yaml")
    with pytest.raises(s3.ContractError, match="train did not write"):
        s3.resume(tmp_path)


def test_a_resumed_run_keeps_its_replay_its_schedules_and_its_past(tmp_path, monkeypatch):
    run, sizes = crashed(SAC, tmp_path / "a"), []
    before = run.metrics()
    assert (run.finished, run.steps, before[STEPS][-1]) == (False, 512, 640)
    sample = s3.ReachAvoidReplayBuffer.sample
    monkeypatch.setattr(
        s3.ReachAvoidReplayBuffer, "sample", lambda self, *a, **k: sizes.append(self.n_usable) or sample(self, *a, **k)
    )
    assert_one_history(s3.resume(run.path))
    assert 512 <= sizes[0] < 600
    whole = s3.train(SAC, tmp_path / "b", {"evaluation.every": 128})
    np.testing.assert_allclose(run.metrics()["train/gamma"], whole.metrics()["train/gamma"])
    np.testing.assert_array_equal(run.metrics()[SECONDS][:4], before[SECONDS][:4])
    assert not list(run.path.rglob("*.npz"))
    stamps = {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}
    s3.resume(run.path)
    assert stamps == {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}


def test_a_damaged_checkpoint_or_table_end_is_gone_back_from(tmp_path):
    run = crashed(PPO, tmp_path)
    os.truncate(run.checkpoints[-1], 1000)
    with (tmp_path / "metrics.csv").open("a") as table:
        table.write("70")
    with pytest.warns(UserWarning, match="checkpoint before it"):
        assert_one_history(s3.resume(tmp_path))


def test_no_checkpoint_is_moved_while_the_state_still_names_it(tmp_path, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = crashed(PPO, tmp_path).checkpoints
    os.truncate(before[-1], 1000)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(UserWarning, match="checkpoint before it"), pytest.raises(OSError, match="No space left"):
        s3.resume(tmp_path)
    assert s3.Run(tmp_path).checkpoints == before


def test_a_run_that_died_before_its_first_checkpoint_starts_again(tmp_path):
    crashed(PPO, tmp_path / "a", at=100)
    assert same_weights(s3.resume(tmp_path / "a").model(), s3.train(PPO, tmp_path / "b").model())


def test_a_disk_that_fills_at_any_write_loses_only_the_steps_since_the_checkpoint(tmp_path, monkeypatch):
    fsync, left = os.fsync, [0]

    def filling(descriptor):
        left[0] -= 1
        if left[0] < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", filling)
    for writes in range(1, 15):
        left[0] = writes
        with pytest.raises(OSError, match=r"No space left.*safety-sb3 resume"):
            s3.train(SAC, folder := tmp_path / str(writes), {"steps": 520})
        left[0] = 1000
        assert_one_history(s3.resume(folder))


def test_real_signals_and_a_kill_leave_one_run(tmp_path):
    flag, folder = tmp_path / "full speed", tmp_path / "my run"
    keywords = {"trouble": "crawl", "after": 80, "unless": str(flag)}
    s3.load_recipe(COUNTER, {"env_kwargs": keywords, "steps": 2048, "evaluation.episodes": 0}).save(tmp_path / "r.yaml")
    arguments, steps = ("train", tmp_path / "r.yaml", "--out", folder), 0
    for number, status in [(signal.SIGINT, 130), (signal.SIGKILL, -9), (signal.SIGTERM, 143)]:
        process = command(*arguments)
        wait_for(lambda steps=steps: (folder / "run.json").exists() and s3.Run(folder).steps > steps, process)
        if number == signal.SIGKILL:
            with pytest.raises(s3.ContractError, match="Another process"):
                s3.resume(folder)
        process.send_signal(number)
        _, errors = process.communicate()
        assert (process.returncode, "Traceback" in errors) == (status, False)
        arguments, steps = ("resume", folder), s3.Run(folder).steps
        assert s3.load(folder / "model.zip").num_timesteps == steps
        assert number == signal.SIGKILL or ("safety-sb3 resume" in errors and steps % 256)
    flag.touch()
    assert_one_history(s3.resume(folder))


def test_in_python_ctrl_c_saves_and_then_raises(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        s3.train(PPO, tmp_path, watch=lambda _: signal.raise_signal(signal.SIGINT))
    assert s3.Run(tmp_path).steps == 260
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_time_budget_stops_a_run_and_the_pause_is_not_training_time(tmp_path, monkeypatch):
    clock, skipped = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock() + skipped[0])
    run = s3.train(PPO, tmp_path, time_budget=1000, watch=lambda _: skipped.__setitem__(0, 1000))
    assert (run.finished, run.steps) == (False, 260)
    skipped[0] = 100_000
    assert_one_history(s3.resume(tmp_path))
    assert 1000 < s3.compare_runs([run])[0]["seconds"]["x"][-1] < 2000


@pytest.mark.parametrize(("reduction", "figure"), [("last", 3), ("sum", 6), ("mean", 2), ("min", 1), ("max", 3)])
def test_numbers_in_info_become_episode_metrics(tmp_path, reduction, figure):
    metrics = ["count"] if reduction == "last" else {"count": reduction}
    assert set(s3.train(COUNTER, tmp_path, {"episode_metrics": metrics, "steps": 300}).metrics()["episode/count"]) == {
        figure
    }


def test_a_misspelt_episode_metric_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="Did you mean 'count'"):
        s3.train(COUNTER, tmp_path, {"episode_metrics": ["cuont"], "steps": 128})


def test_a_factory_beside_the_recipe_is_found_from_anywhere(tmp_path):
    (home := tmp_path / "my project").mkdir()
    (home / "my_own_plant.py").write_text("import gymnasium\nmake = lambda: gymnasium.make('safety_sb3/Dubins-v0')")
    (home / "r.yaml").write_text(
        "learner: ReachAvoidA2C1P\nenv: my_own_plant:make\nsteps: 16\nevaluation: {episodes: 0}"
    )
    s3.train(home / "r.yaml", tmp_path / "run")
    process = command("evaluate", tmp_path / "run", "--episodes", "2", cwd="/")
    assert "2 episodes" in process.communicate()[0]


def test_a_later_or_damaged_state_is_refused(tmp_path):
    crashed(PPO, tmp_path)
    for text, message in [('{"format_version": 2}', "Upgrade"), ("{", "damaged")]:
        (tmp_path / run_module.STATE).write_text(text)
        with pytest.raises(s3.ContractError, match=message):
            s3.resume(tmp_path)


def test_runs_are_grouped_by_recipe_and_get_students_interval(tmp_path):
    runs = [s3.train(PPO, tmp_path / f"a{seed}", {"seed": seed}) for seed in range(3)]
    s3.train(PPO, tmp_path / "deeper" / "b", {"hyperparameters.gamma": 0.5})
    three, one = s3.compare_runs([tmp_path, runs[0]], "eval/mean_reward", 0.9)
    assert (three["seeds"], three["label"], one["label"]) == ([0, 1, 2], "SafetyPPO1P", "gamma=0.5")
    finals = [run.metrics()["eval/mean_reward"][-1] for run in runs]
    expected = stats.ttest_1samp(finals, 0).confidence_interval(0.9)
    np.testing.assert_allclose([three["steps"][key][-1] for key in ("low", "high")], expected)
    assert np.isnan(one["steps"]["low"]).all()
    assert [ax.get_xlabel() for ax in s3.plot_runs([tmp_path]).axes] == ["env steps", "training time (s)"]
    with pytest.raises(s3.ContractError, match="Did you mean 'eval/success_rate'"):
        s3.compare_runs(runs, "eval/sucess_rate")
    (with_copy,) = s3.compare_runs([*runs, shutil.copytree(runs[0].path, tmp_path / "copy")], "eval/mean_reward", 0.9)
    np.testing.assert_allclose([with_copy["steps"][key][-1] for key in ("low", "high")], expected)


def test_a_run_can_be_moved(tmp_path):
    shutil.move(crashed(SAC, tmp_path / "here").path, tmp_path / "there")
    assert_one_history(s3.resume(tmp_path / "there"))


@pytest.mark.parametrize("recipe", [PPO, SAC], ids=["PPO", "SAC"])
def test_one_simulator_trains_evaluates_and_refines(recipe, tmp_path, monkeypatch):
    built = []

    def only_one(num_envs):
        built.append(num_envs)
        return s3.make_tensor_env(recipe["env"], num_envs, max_episode_steps=20)

    monkeypatch.setattr(plants, "only_one", only_one, raising=False)
    monkeypatch.setattr(building, "_ONLY_SIMULATORS", {})
    changes = {
        "env": f"{plants.__name__}:only_one",
        "env_kwargs": {},
        "one_simulator": True,
        "refine": {"effort": 0.02},
    }
    assert_one_history(run := s3.train(recipe | changes, tmp_path / "run"))
    assert built == [4]
    assert np.isfinite(run.metrics()["eval/success_rate"]).sum() == 4
    with pytest.raises(s3.ContractError, match="another process"):
        s3.train(recipe | changes | {"n_envs": 8}, tmp_path / "other")
