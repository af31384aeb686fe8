site_name: lightning_ensemble
site_description: Lightning callbacks for stacking, calibration, conformal sets, OOD detection and label issues.
# Plain .html addresses let the site be read from a disk, with no server.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false  # The theme's fonts would come from the net.
  features: [navigation.sections, navigation.footer, content.code.copy]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Python guides:
      - filters.md
      - uncertainty.md
      - decisions.md
      - labels.md
      - audit.md
      - multi-label.md
      - projects.md
      - ensemble.md
      - evaluator.md
      - devices.md
      - tracking.md
  - Command line guides:
      - cli.md
      - your-data.md
      - pretrained.md
  - Benchmarks:
      - Overview: benchmarks/index.md
      - benchmarks/accuracy.md
      - benchmarks/uncertainty.md
      - benchmarks/decisions.md
      - benchmarks/label-issues.md
      - benchmarks/multi-label.md
      - benchmarks/recipes.md
      - extending.md
      - speed.md
      - filter-paper.md
      - spectral-paper.md
  - Reference:
      - methods.md
      - api.md
      - contributing.md

# Under --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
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
          paths: [.]
          options:
            docstring_style: google
            extensions: [docs/examples_as_code.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
