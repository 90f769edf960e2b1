site_name: bayes_kfam
docs_dir: docs
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            # The docstrings leave out parameters and types that the signatures make plain.
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - getting-started.md
  - command-line.md
  - novelty.md
  - Changes: [change-test.md, change-search.md, monitor.md, normal-behaviour.md]
  - Models: [choosing-a-model.md, tables.md, time-and-space.md, structure.md, markov-fields.md, priors.md, workflow.md, estimators.md, with-pymc.md, extending.md]
  - Reference: [mathematics.md, limits.md, performance.md, saved-format.md, architecture.md, api.md, glossary.md, bibliography.md, changelog.md]
