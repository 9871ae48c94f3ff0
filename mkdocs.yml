# The documentation site. `make docs` builds it into site/.
site_name: hixl
site_description: Collectives, transfers, shared weights and KV caches for simulated NPUs
copyright: This project is independent of Huawei, and drives no Ascend hardware.
use_directory_urls: false  # so that the pages also work without a web server
strict: true

exclude_docs: |
  /docs.mk
  /tools/
not_in_nav: |
  /source/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Guides:
      - Running jobs:
          - launching.md
          - clusters.md
          - rank-tables.md
      - Communication:
          - collectives.md
          - moe.md
          - transfers.md
      - Memory and streams:
          - devices.md
          - streams.md
          - weights.md
          - sharded-weights.md
      - KV caches:
          - kv-caches.md
          - serving.md
          - rollouts.md
      - The pool:
          - pool.md
          - pool-deployment.md
          - pool-tenants.md
          - pool-disk.md
          - pool-hosts.md
          - pool-removal.md
          - pool-monitoring.md
      - Finding problems:
          - diagnosis.md
          - report.md
          - slowdown.md
          - hangs.md
          - other-tools.md
          - traces.md
      - With other software:
          - pytorch.md
          - npu.md
          - npu-operators.md
          - npu-graphs.md
          - acl.md
          - huggingface.md
          - vllm.md
          - vllm-kv.md
          - vllm-weights.md
          - sglang.md
          - mooncake.md
          - hccl.md
      - performance.md
  - Reference:
      - glossary.md
      - settings.md
      - limits.md
      - failures.md
      - security.md
      - Python API:
          - reference/hixl.md
          - reference/hixl.trace.md
          - reference/hixl.weights.md
          - reference/hixl.weights.vllm.md
          - reference/collectives.md
          - reference/collectives.diagnosis.md
          - reference/collectives.ranktable.md
          - reference/collectives.torch.md
          - reference/collectives.npu.md
          - reference/kvpool.md
          - reference/kvpool.mooncake.md
          - reference/kvpool.serving.md
          - reference/kvpool.sglang.md
          - reference/kvpool.vllm.md
          - reference/launcher.md
  - Commands: []  # filled in by docs/tools/command_pages.py
  - Development:
      - architecture.md
      - rpc.md
      - contributing.md
      - soak.md
      - proofs.md

theme:
  name: material
  font: false  # web fonts would load from another host
  features:
    - content.code.copy
    - navigation.indexes
    - navigation.sections
    - navigation.tabs
    - navigation.top
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css:
  - assets/style.css

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

hooks:
  - docs/tools/command_pages.py
  - docs/tools/source_pages.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # read the source and import nothing, so no PyTorch or vLLM
            extensions: [docs/tools/api_reference.py]
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            docstring_section_style: list
            filters: ["!^_", "^__.+__$", "!^__(all|del|init|post_init|reduce|repr|slots)__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            line_length: 88
            separate_signature: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true
