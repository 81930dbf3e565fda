site_name: safety_sb3
site_description: Hamilton-Jacobi safety and reach-avoid reinforcement learning on Stable-Baselines3
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.tabs, navigation.sections, navigation.footer]
extra_css: [style.css]
nav:
  - Home: index.md
  - Protect a driver: protect.md
  - Tutorial: tutorial.md
  - How-to:
      - Describe the problem:
          - Wrap a simulator: wrappers.md
          - Write an env: environments.md
          - Adapt a batched simulator: simulators.md
          - Name each limit: named-margins.md
          - Allow for a disturbance: games.md
          - Allow for real hardware: hardware.md
          - Reach a target and stay: stages.md
          - Reach any goal: goals.md
          - Learn from logs: logs.md
      - Learn:
          - Choose a learner: learners.md
          - sb3-contrib's learners: contrib.md
          - The zoo: zoo.md
          - Save, load and reuse: checkpoints.md
          - Work from the command line: runs.md
          - Try many settings: sweeps.md
      - Refine and check:
          - Refine a model: refine.md
          - Evaluate a model: evaluation.md
          - Compare with the truth: truth.md
          - Certify a filter: certificates.md
      - Deploy:
          - Use a filter: filters.md
          - Change the world at run time: changing.md
          - Learn a task behind a filter: behind-a-filter.md
          - Export to C: deploy.md
          - Try a filter on logs: replay.md
          - Run a filter in ROS 2: ros.md
      - Extend:
          - Bring your own controller: controllers.md
          - Bring your own dynamics: dynamics.md
          - Write a plugin: plugins.md
          - Come from safety-stable-baselines: migrating.md
      - Worked examples:
          - Overview: tasks/index.md
          - Quadrotor: tasks/planar-quadrotor.md
          - Quadrotor with 13 states: tasks/quadrotor13.md
          - Quadruped: tasks/go1.md
          - Car: tasks/bicycle.md
          - Inverted pendulum: tasks/inverted-pendulum.md
          - Hopper: tasks/hopper.md
          - Crane: tasks/crane.md
          - Klotski: tasks/klotski.md
          - Many robots: tasks/swarm.md
          - A lidar: tasks/rooms.md
  - Concepts:
      - Margins, values and filters: concepts.md
      - The backups: backups.md
      - How it works: methods.md
      - Architecture: architecture.md
      - Glossary: glossary.md
  - Reference:
      - Python:
          - Learners: reference/learners.md
          - Models and refining: reference/models.md
          - Certificates, filters and export: reference/filters.md
          - Wrappers and signed distances: reference/wrappers.md
          - Environments: reference/environments.md
          - Evaluation and callbacks: reference/evaluation.md
          - The oracle and pictures: reference/truth.md
          - The league: reference/league.md
          - Recipes, runs and sweeps: reference/experiments.md
          - Stages and warm starts: reference/stages.md
          - Backups and schedules: reference/backups.md
          - Buffers: reference/buffers.md
          - Learner classes: reference/classes.md
          - The plugin API: reference/plugins.md
      - Plugins:
          - Deploy: reference/deploy.md
          - Simulators: reference/simulators.md
          - Tasks: reference/tasks.md
          - Logs: reference/logs.md
          - ROS 2: reference/ros.md
          - The zoo: reference/zoo.md
      - Rules and figures:
          - The env contract: contract.md
          - Recipes: recipes.md
          - File formats: formats.md
          - Benchmarks: benchmarks.md
hooks: [docs/hooks.py, docs/keyword_tables.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - admonition
  - attr_list
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
plugins:
  - search
  - autorefs
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            filters: ["!^_"]
