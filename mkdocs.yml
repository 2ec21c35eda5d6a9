site_name: jaxbatch
site_description: Pure-functional batching for JAX
strict: true
use_directory_urls: false
theme:
  name: material
  font: false
  palette: {primary: teal}
  features: [content.code.copy, navigation.sections, navigation.footer]
extra_css: [style.css]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
nav:
  - Starting:
      - Tour: index.md
      - guides/records.md
      - recipes.md
      - switching.md
      - migration.md
  - Training:
      - guides/training.md
      - guides/devices.md
      - guides/checkpoints.md
      - guides/bottleneck.md
  - Reading data:
      - guides/files.md
      - guides/images.md
      - guides/chunks.md
      - guides/precompute.md
  - Shaping batches:
      - guides/series.md
      - guides/sequences.md
      - guides/mixtures.md
      - guides/sampling.md
      - guides/private-training.md
  - Reference:
      - api.md
      - faq.md
      - limits.md
      - formats.md
      - upgrading.md
      - benchmarks.md
