site_name: fusestep
# The site is read as local files: links name their .html file, and nothing needs a server or a network.
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: "*.py*"
extra_css: [style.css]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true
      pygments_style: xcode
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/reference.py]
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            line_length: 110
            docstring_options:
              warn_missing_types: false
nav:
  - Quick start: index.md  # at the top level, or else links to the home page name a folder
  - trainers.md
  - any-optimizer.md
  - memory.md
  - usage.md
  - migration.md
  - Features:
      - clipping.md
      - storage.md
      - muon.md
      - sparse.md
      - gpu.md
      - distributed.md
  - rules.md
  - Details:
      - paths.md
      - differences.md
      - performance.md
      - reference.md
      - architecture.md
