site_name: tracemerge
site_description: Which kernels and code regions used your GPUs' energy, and how sure that is
site_dir: build/site
strict: true
use_directory_urls: false
hooks: [.ci/site_hooks.py]

theme:
  name: readthedocs
  highlightjs: false # it would come from a CDN

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Guides:
      - guides/find-what-costs-most.md
      - guides/check-a-change.md
      - guides/choose-a-clock.md
      - guides/measure-every-kernel.md
      - guides/follow-a-training-run.md
      - guides/mark-regions.md
      - guides/run-on-a-cluster.md
      - guides/measure-a-server.md
      - guides/publish-figures.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/columns.md
      - reference/warnings.md
      - reference/inputs.md
      - reference/sensors.md
      - reference/outputs.md
      - reference/formats.md
      - reference/glossary.md
  - Explanation: [method.md, validation.md, architecture.md]
  - Project: [changelog.md, contributing.md, benchmarks.md]
