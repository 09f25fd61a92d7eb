site_name: hostline
site_dir: build/site
strict: true
use_directory_urls: false # So that the site opens from a disk too.
hooks: [tools/docs_hooks.py]
not_in_nav: /source/
exclude_docs: contents.yml
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences: [{ name: mermaid, class: mermaid }]

plugins:
  - search

nav:
  - Home: index.md
  - guide.md
  - Recipes:
      - recipes/cpu-experts.md
      - recipes/disk-table.md
      - recipes/debugging.md
      - recipes/guided-decoding.md
      - recipes/continuous-batching.md
      - recipes/finish-later.md
      - recipes/kv-offload.md
      - recipes/scipy-layer.md
      - recipes/video-pipeline.md
      - recipes/two-processes.md
      - recipes/cpp-extension.md
      - recipes/benchmark-gate.md
      - recipes/from-hostfunc.md
      - recipes/from-jax.md
      - recipes/from-nvbench.md
      - recipes/from-iree.md
  - Topics:
      - arrays.md
      - torch-compile.md
      - limits.md
      - comparison.md
      - cpp.md
      - performance.md
  - Reference:
      - reference/index.md
      - reference/calls.md
      - reference/devices.md
      - reference/memory.md
      - reference/copies.md
      - reference/timelines.md
      - reference/errors.md
      - reference/frameworks.md
      - reference/bench.md
      - reference/types.md
  - Working on hostline:
      - architecture.md
      - source/CONTRIBUTING.md
