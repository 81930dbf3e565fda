PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))

.PHONY: demo test test-slow test-quick test-oldest test-sims test-board test-ros test-velocity check check-types check-others docs bench

demo: .venv/.installed ## Protect a pilot that overshoots, draw the result and export the filter
	$(BIN)/safety-sb3 demo

test: .venv/.installed-dev ## Run the tests, but for those in tests/slow.txt
	@sed 's/^/--deselect=/' tests/slow.txt > .venv/not-slow.txt
	$(BIN)/python -m pytest -n 2 --dist worksteal @.venv/not-slow.txt

test-slow: .venv/.installed-dev ## Run the others, before a release
	$(BIN)/python -m pytest -n 2 --dist worksteal @tests/slow.txt

# The mathematics, the updates, the wrappers, the filters and the promises to users.
QUICK_TESTS := tests/test_backups.py tests/test_buffers_replay.py tests/test_buffers_rollout.py tests/test_fast_updates.py \
	tests/test_gamma_anneal.py tests/test_learners.py tests/test_roster.py tests/test_sdf.py \
	tests/test_tensor_env.py tests/test_two_players.py tests/engine/test_collection.py tests/engine/test_format1.py \
	tests/engine/test_sharpened_units.py tests/envs tests/league tests/shield/test_certificate.py \
	tests/shield/test_filters.py tests/verify/test_evaluation.py tests/verify/test_oracle.py tests/wrappers

test-quick: .venv/.installed-dev ## Run the fast tests, for use while working
	$(BIN)/python -m pytest -n 2 $(QUICK_TESTS)

# Enough to use every dependency.
OLDEST_TESTS := tests/cli/test_commands.py tests/engine/test_format1.py tests/engine/test_constant_entries.py \
	tests/engine/test_sb3_habits.py tests/engine/test_accepted_forms.py tests/test_fast_updates.py tests/test_migrating.py \
	tests/test_compiled_updates.py \
	tests/engine/test_collection.py::test_sb3s_callbacks_and_progress_bar tests/verify/test_pictures.py \
	tests/experiments/test_recipes.py tests/experiments/test_trust_and_edits.py tests/league/test_board.py \
	tests/experiments/test_sweeps.py::test_a_search_and_early_stopping_on_a_head_node_that_was_started_apart \
	tests/shield/test_export.py::test_a_latching_filter_runs_without_torch_and_carries_its_certificate \
	plugins/safety-sb3-contrib/tests/test_contrib.py::test_masks_hold_in_training_and_in_evaluation \
	plugins/safety-sb3-tasks/tests/test_tasks.py::test_a_robot_fails_exactly_when_gymnasiums_falls \
	plugins/safety-sb3-logs/tests/test_log_files.py plugins/safety-sb3-logs/tests/test_logs_format1.py \
	plugins/safety-sb3-logs/tests/test_robot_logs.py plugins/safety-sb3-deploy/tests/test_operators.py

test-oldest: .venv-oldest/.installed ## Run some tests with each dependency at its lower bound
	.venv-oldest/bin/python -m pytest $(OLDEST_TESTS)

test-sims: .venv-sims/.installed ## Test the simulators' adapters against the real packages
	SAFETY_SB3_ALL_SIMS=1 .venv-sims/bin/python -m pytest -rP --show-capture=stdout plugins/safety-sb3-sims

test-board: .venv/.installed-dev ## Run filters in C on an emulated Cortex-M4F
	@command -v arm-none-eabi-gcc && command -v qemu-system-arm || { \
		echo "This needs: apt-get install gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm"; exit 1; }
	SAFETY_SB3_BOARD=1 $(BIN)/python -m pytest -rP --show-capture=stdout plugins/safety-sb3-deploy -k board

# Discovery uses multicast, so it gets a network of its own, which has only the loopback interface.
ALONE := unshare --net $(if $(filter 0,$(shell id -u)),,--map-root-user)

test-ros: .venv-ros/.installed .venv-ros/cart.onnx ## Test the ROS 2 node against rclpy, without torch (Linux)
	PYTHONDONTWRITEBYTECODE=1 .venv-ros/bin/colcon --log-base .venv-ros/log build --paths plugins/safety-sb3-ros \
		--build-base .venv-ros/build --install-base .venv-ros/install --event-handlers console_direct-
	$(ALONE) sh -ec 'ip link set lo up; SAFETY_SB3_ROS=$(CURDIR)/.venv-ros \
		.venv-ros/bin/python -m pytest --noconftest -rP --show-capture=stdout plugins/safety-sb3-ros/tests/test_live.py'

ROBOT ?= half-cheetah

test-velocity: .venv/.installed-dev .venv-safety-gym/.installed ## Train a guarded policy, and play it in Safety-Gymnasium
	mkdir -p runs/velocity
	OMP_NUM_THREADS=1 SAFETY_SB3_BENCHMARKS=runs/velocity $(BIN)/python -m tests.benchmarks.velocity $(ROBOT)
	.venv-safety-gym/bin/python plugins/safety-sb3-tasks/tests/in_safety_gymnasium.py runs/velocity/$(ROBOT).json

check: .venv/.installed-dev ## Lint, check types and imports, and build the docs
	@$(MAKE) --no-print-directory --jobs=2 check-types check-others

check-types:
	$(BIN)/mypy

check-others:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

docs: .venv/.installed-dev ## Serve the docs on this machine
	$(BIN)/mkdocs serve

bench: .venv/.installed-dev ## Measure the tables of docs/benchmarks.md anew
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python -m tests.benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) --editable '.[fast,onnx]'
	@touch $@

.venv/.installed-dev: pyproject.toml $(PLUGINS:=/pyproject.toml) constraints.txt | $(BIN)/python
	@echo "Installing into .venv with the development tools; the first time takes a few minutes."
	$(INSTALL) --editable '.[dev,docs,fast,onnx,tune]' $(addprefix --editable ,$(PLUGINS)) \
		--editable 'plugins/safety-sb3-logs[bags]' --editable 'plugins/safety-sb3-sims[vmas]' --editable 'plugins/safety-sb3-tasks[go1]'
	@touch .venv/.installed $@

# mjlab pins MuJoCo, and MJX must be of the same release.
.venv-sims/.installed: pyproject.toml plugins/safety-sb3-sims/pyproject.toml constraints.txt
	@echo "Installing six simulators into .venv-sims, which takes about 4 GB."
	$(PYTHON) -m venv .venv-sims
	.venv-sims/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --editable . pytest \
		--editable 'plugins/safety-sb3-sims[brax,envpool,maniskill,mjlab,playground,vmas]' 'mjlab==1.6.*' 'mujoco-mjx==3.11.*'
	@touch $@

# Safety-Gymnasium does not import on a later Python.
.venv-safety-gym/.installed:
	@command -v micromamba || { echo "This needs micromamba: https://mamba.readthedocs.io"; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-safety-gym --channel conda-forge python=3.10 pip
	.venv-safety-gym/bin/python -m pip install --quiet --no-compile safety-gymnasium==1.0.0 onnxruntime
	@touch $@

# This rclpy is a third party's build, and only for tests.
.venv-ros/.installed: plugins/safety-sb3-ros/setup.py
	$(PYTHON) -m venv .venv-ros
	.venv-ros/bin/python -m pip install --quiet --no-compile 'ros-rclpy[fastrtps]' ros-diagnostic-msgs ros-geometry-msgs \
		ros-sensor-msgs ros-std-srvs colcon-ros onnxruntime pytest ruamel.yaml
	@touch $@

.venv-ros/cart.onnx: plugins/safety-sb3-ros/tests/ros_filters.py plugins/safety-sb3-ros/safety_sb3_ros/exporting.py \
		.venv/.installed-dev | .venv-ros/.installed
	PYTHONPATH=. $(BIN)/python $< .venv-ros

.venv-oldest/.installed: pyproject.toml $(PLUGINS:=/pyproject.toml)
	@echo "Installing the lower bounds into .venv-oldest. On Linux, that torch is a CUDA build of several GB."
	$(PYTHON) -m venv .venv-oldest
	grep -ohE '"[a-z][]a-z0-9[-]*>=[0-9.]+' $^ | sed -E 's/"//; s/\[.*\]//; s/>=/==/' | sort -u > .venv-oldest/floors.txt
	.venv-oldest/bin/python -m pip install --quiet --no-compile --constraint .venv-oldest/floors.txt \
		--editable '.[fast,onnx,tune]' $(addprefix --editable ,$(PLUGINS)) hypothesis pytest rosbags
	@touch $@
