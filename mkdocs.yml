site_name: safety_sb3
site_description: Hamilton-Jacobi safety and reach-avoid reinforcement learning on Stable-Baselines3
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.tabs, navigation.sections, navigation.footer]
extra_css: [style.css]
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Make a filter:
      - Protect a driver: protect.md
      - Environments: environments.md
      - Allow for real hardware: hardware.md
      - Change the world at run time: changing.md
      - Worked examples: examples.md
  - Deploy:
      - Use a filter: filters.md
      - Certificates: certificates.md
      - Export to C: deploy.md
      - Run a filter in ROS 2: ros.md
      - Use a robot's logs: logs.md
  - Research:
      - Concepts: concepts.md
      - Choose a learner: learners.md
      - Allow for a disturbance: games.md
      - Targets: targets.md
      - Refine a model: refine.md
      - Evaluate a model: evaluation.md
      - Learn a task behind a filter: behind-a-filter.md
      - More learners: zoo.md
      - Work from the command line: runs.md
      - Bring your own parts: controllers.md
      - Write a plugin: plugins.md
      - Come from safety-stable-baselines: migrating.md
      - How it works: methods.md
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
          - Recipes: recipes.md
          - File formats: formats.md
          - Benchmarks: benchmarks.md
          - Architecture: architecture.md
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
