site_name: streamsvd
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another site
nav:
  - index.md
  - Tutorial:
      - tutorial.md
  - How-to:
      - edge-lists.md
      - matrices.md
      - tables.md
      - solvers.md
      - memory.md
      - clusters.md
      - clustering.md
      - embedding.md
      - growing-graphs.md
      - completion.md
      - recommendations.md
      - pca.md
      - recipes.md
      - r-learner.md
      - local-pce.md
      - panels-and-surveys.md
  - Reference:
      - reference/api.md
      - reference/api-inference.md
      - reference/api-causal.md
      - reference/api-engine.md
      - reference/commands.md
      - reference/edge-lists.md
      - reference/matrices.md
      - reference/tables.md
      - reference/solvers.md
      - reference/memory.md
      - reference/clusters.md
      - reference/clustering.md
      - reference/embedding.md
      - reference/completion.md
      - reference/recommendations.md
      - reference/pca.md
      - reference/r-learner.md
      - reference/local-pce.md
      - reference/panels-and-surveys.md
      - store-format.md
      - design.md
  - Validation:
      - performance.md
      - thesis.md
      - validation/transfers.md
      - validation/clustering.md
      - validation/embedding.md
      - validation/completion.md
      - validation/pca.md
      - validation/causal-suite.md
      - validation/r-learner.md
      - validation/local-pce.md
      - validation/panels-and-surveys.md
extra_css: [style.css]
hooks: [docs/hooks.py]
exclude_docs: "*.py*"
markdown_extensions: [tables, fenced_code]
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_options: { warnings: false }
            show_root_heading: true
            show_root_full_path: true
            inherited_members: true
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            extensions: [docs/hooks.py]
            show_source: false
            show_bases: false
            heading_level: 3
            filters: ["!^_"]
