# `make docs` builds the manual into build/site.
site_name: replaybank
site_dir: build/site
watch: [README.md, src]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Concepts: concepts.md
  - Glossary: glossary.md
  - Guides:
      - Online RL: online.md
      - Offline RL and imitation: offline.md
      - Cameras: cameras.md
      - GPU simulators: gpu.md
      - Many processes: processes.md
      - Many machines: ray.md
      - Recipes: recipes.md
      - Examples: examples.md
      - Coming from other buffers: coming-from.md
  - Reference:
      - Buffers: buffers.md
      - Sampling: sampling.md
      - Views: views.md
      - Labels and filters: labels.md
      - Annotations, statistics, returns: deriving.md
      - Storage: storage.md
      - Checkpoints: checkpoints.md
      - Integrations: integrations.md
      - API: api.md
      - API of the integrations: api-integrations.md
  - Datasets:
      - Loading: files.md
      - Formats: formats.md
      - Export: export.md
      - The command: command.md
  - Project:
      - Benchmarks: benchmarks.md
      - Platforms: platforms.md
      - Architecture: architecture.md
      - Contributing: contributing.md
      - Public test data: test-data.md

# Any warning fails the build: a broken link or anchor, or a page that `nav` lacks.
strict: true
validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

theme:
  name: material
  font: false # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search:
      separator: '[\s\-.,:=()\[\]"/]+' # so that `sample` finds `Sampler.sample(n)`
  - include-markdown
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false # it reads the source, so nothing need be compiled or installed
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_"]
            group_by_category: false
            inherited_members: true
            line_length: 88
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_object_full_path: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
