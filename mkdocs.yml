site_name: hostline
site_dir: build/site
strict: true
use_directory_urls: false # So that the site opens from a disk too.
hooks: [tools/docs_hooks.py]
not_in_nav: /source/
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
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            # The stub stands for the compiled module, so the docs need no build.
            allow_inspection: false
            docstring_style: null
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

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
  - Working on hostline:
      - architecture.md
      - source/CONTRIBUTING.md
