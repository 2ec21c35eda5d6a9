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
  - Tour: index.md
  - Guides:
      - guides/compiled-epochs.md
      - guides/evaluation.md
      - guides/devices.md
      - guides/checkpoints.md
      - guides/disk.md
      - guides/files.md
      - guides/records.md
      - guides/precompute.md
      - guides/images.md
      - guides/chunks.md
      - guides/splits.md
      - guides/sequences.md
      - guides/language-models.md
      - guides/episodes.md
      - guides/graphs.md
      - guides/ramps.md
      - guides/weights.md
      - guides/private-training.md
      - guides/bottleneck.md
  - Reference:
      - migration.md
      - upgrading.md
      - api.md
      - limits.md
      - faq.md
      - benchmarks.md
      - development.md
