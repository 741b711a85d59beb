site_name: sb3_dueling
use_directory_urls: false  # so that site/ opens without a server
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /source/
extra_css: [site.css]
watch: [README.md, CHANGELOG.md, sb3_dueling]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # it would load from the network

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: sphinx
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}  # classes describe their constructors
            members: false
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Getting started:
      - spaces.md
      - from-dqn.md
      - inventory.md
      - troubleshooting.md
  - Envs and data:
      - actions.md
      - masks.md
      - history.md
      - self-play.md
      - logs.md
      - vector-envs.md
      - atari.md
      - atari-env.md
  - Training and deployment:
      - zoo.md
      - tuning.md
      - gpu.md
      - saving.md
      - inspecting.md
      - export.md
  - Reference:
      - settings.md
      - algorithm.md
      - learners.md
      - api.md
  - Results:
      - results.md
      - results-features.md
      - results-atari.md
      - theory.md
      - speed.md
  - Development:
      - code.md
      - changelog.md
