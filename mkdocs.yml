# The config of Zensical, which `make docs` runs.
site_name: trajdist
docs_dir: build/docs # written by scripts/generate_docs.py
use_directory_urls: false # so that the built site also works from the file system

theme:
  font: false # the site loads nothing from other hosts
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            members_order: source
            merge_init_into_class: true
            show_overloads: false

nav:
  - Overview: index.md
  - Getting started:
      - Tutorial: tutorial.md
      - Your own data: guide.md
      - From weights to a paper: paper.md
      - Python API: python-api.md
      - Troubleshooting: troubleshooting.md
  - Data:
      - Cohorts: cohorts.md
      - Images: images.md
      - Crops, slides and volumes: examples.md
      - Scale: scale.md
  - Training:
      - Launching: training.md
      - Backbones: backbones.md
      - Sweeps: sweeps.md
      - Tasks: tasks.md
      - Pretraining: pretraining.md
      - Early warning: early-warning.md
      - GPUs: gpu.md
      - Resuming: resuming.md
      - Slurm: slurm.md
      - Plugins: extending.md
  - Results:
      - Evaluation: results.md
      - The report: report.md
      - Comparisons and ensembles: comparing.md
      - Prediction and export: predicting.md
      - Studies: study.md
      - What history is worth: history.md
  - Reference:
      - Commands: reference/cli.md
      - Python: reference/api.md
      - Configuration: configuration.md
      - Formats: formats.md
      - Changelog: changelog.md
  - Background:
      - Method: method.md
      - Performance: performance.md
      - Measurements: measurements.md
      - Architecture: architecture.md
      - Development: development.md
