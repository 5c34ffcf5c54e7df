site_name: thinc-shims
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Wrapping and training: wrapping.md
      - Fine-tuning: finetuning.md
      - Pretrained models: pretrained.md
      - Sequences: sequences.md
      - spaCy: spacy.md
      - Transformers in spaCy: transformers.md
      - Saving: saving.md
      - Checkpoints: checkpoints.md
      - Export: export.md
      - Serving: serving.md
      - Keras files: keras-files.md
      - GPUs and mixed precision: gpu.md
      - Data parallelism: parallel.md
      - Hosting: hosting.md
      - PyLayer: pylayer.md
      - Moving from Thinc's wrappers: migrating.md
      - Adding a framework: backends.md
  - Reference:
      - Names and commands: reference.md
      - API: api.md
      - Guarantees: guarantees.md
      - Frameworks: frameworks.md
      - What a checkpoint holds: checkpoint-contents.md
      - What exports: exportable.md
      - Hosts: hosts.md
      - Signatures: signature.md
      - Tested architectures: architectures.md
      - Stored formats: format.md
      - Speed: speed.md
  - Troubleshooting: troubleshooting.md
  - Architecture: architecture.md
