# `mkdocs build` writes the manual and the API reference to site/, and fails on a broken link.
site_name: rllib-ext
strict: true
use_directory_urls: false  # So that site/index.html works without a server.
theme: {name: readthedocs, navigation_depth: 2}
exclude_docs: tools/
hooks: [docs/tools/hooks.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - Getting started: [tutorial.md, examples.md, compatibility.md, from-rllib.md]
  - Your problem: [spaces.md, actions.md, agents.md, teams.md, jax.md]
  - Training: [experiments.md, defaults.md, models.md, own-models.md, clusters.md]
  - A head start: [imitation.md, recordings.md, warm-start.md, curriculum.md]
  - Shipping: [deployment.md, export-format.md, unity.md]
  - Reference: [api.md, keys.md, commands.md, performance.md, architecture.md]
