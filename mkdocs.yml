site_name: fusestep
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
nav:
  - index.md
  - usage.md
  - newer-optimizers.md
  - muon.md
  - clipping.md
  - trainers.md
  - memory.md
  - state-bits.md
  - distributed.md
  - tutorial.md
  - rules.md
  - paths.md
  - sparse.md
  - gpu.md
  - differences.md
  - performance.md
  - reference.md
  - architecture.md
