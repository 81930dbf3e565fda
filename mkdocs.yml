site_name: safety_sb3
site_description: Hamilton-Jacobi safety and reach-avoid reinforcement learning on Stable-Baselines3
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - Quick start: index.md
  - Guide:
      - Environments: environments.md
      - From Pendulum to a safe set: pendulum.md
      - Wrappers and checks: wrappers.md
      - Learners: learners.md
      - Games and the league: games.md
      - The backups: backups.md
      - Evaluation: evaluation.md
      - Saving and loading: checkpoints.md
      - Benchmarks: benchmarks.md
      - Architecture and plugins: architecture.md
  - Reference:
      - One-player learners: reference/learners.md
      - Two players and the league: reference/games.md
      - Backups and schedules: reference/backups.md
      - Environments: reference/environments.md
      - Wrappers and checks: reference/wrappers.md
      - Evaluation and callbacks: reference/evaluation.md
      - Buffers: reference/buffers.md
      - Loading and lookup: reference/loading.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - admonition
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
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            filters: ["!^_"]
