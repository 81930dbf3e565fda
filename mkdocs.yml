site_name: safety_sb3
site_description: Hamilton-Jacobi safety and reach-avoid reinforcement learning on Stable-Baselines3
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - Quick start: index.md
  - From a recipe to a filter: tutorial.md
  - Choosing a learner: learners.md
  - Concepts:
      - The environment contract: environments.md
      - The backups: backups.md
      - The naming law: naming.md
  - Experiments:
      - Recipes: recipes.md
      - Runs and commands: runs.md
      - Sweeps: sweeps.md
  - How to:
      - From Pendulum to a safe set: pendulum.md
      - Batched simulators: simulators.md
      - Wrappers and checks: wrappers.md
      - "Many limits: named margins": named-margins.md
      - Games and the league: games.md
      - Refining: refine.md
      - Evaluation: evaluation.md
      - Checking against the truth: truth.md
      - Certificates: certificates.md
      - Filters and export: filters.md
      - Your own controller: controllers.md
      - Delay, noise and unknown parameters: hardware.md
      - From a run to C: deploy.md
      - Trying a filter on logs: replay.md
      - Two-stage problems: stages.md
      - Any goal: goals.md
      - Warm starts: warm-starts.md
      - Learning from logs: from-logs.md
      - Logs and learned simulators: logs.md
      - Saving and loading: checkpoints.md
      - More learners: contrib.md
      - The zoo: zoo.md
      - Learning behind a filter: behind-a-filter.md
      - Writing a plugin: plugins.md
      - Coming from safety-stable-baselines: migrating.md
  - Tasks:
      - Overview: tasks/index.md
      - Quadrotor: tasks/planar-quadrotor.md
      - Quadrotor with 13 states: tasks/quadrotor13.md
      - Quadruped: tasks/go1.md
      - Car: tasks/bicycle.md
      - Inverted pendulum: tasks/inverted-pendulum.md
      - Hopper: tasks/hopper.md
      - Crane: tasks/crane.md
      - Klotski: tasks/klotski.md
  - Project:
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
  - Reference:
      - Backups and schedules: reference/backups.md
      - Learners: reference/learners.md
      - The league: reference/league.md
      - Environments: reference/environments.md
      - Wrappers and signed distances: reference/wrappers.md
      - Evaluation and callbacks: reference/evaluation.md
      - The oracle and pictures: reference/truth.md
      - Certificates, filters and export: reference/filters.md
      - Recipes, runs and sweeps: reference/experiments.md
      - Stages and warm starts: reference/stages.md
      - Buffers: reference/buffers.md
      - Lookup and plugins: reference/plugins.md
      - The tasks plugin: reference/tasks.md
      - The logs plugin: reference/logs.md
      - The simulators plugin: reference/simulators.md
      - The deploy plugin: reference/deploy.md
      - The zoo plugin: reference/zoo.md
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - admonition
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            filters: ["!^_"]
