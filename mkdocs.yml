site_name: llmevents
site_description: Streaming LLM responses as bracketed events on a blinker bus
strict: true
use_directory_urls: false # So that site/ can be read from the disk.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  omitted_files: warn
  absolute_links: warn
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
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - tutorial.md
  - Basics: [events.md, bus.md, client.md, requests.md, chat.md, runs.md, transcript.md, providers.md, endings.md, processes.md, migrating.md]
  - Building on it: [tap.md, agents.md, front-ends.md, hosts.md, transforms.md, web.md, audit.md, audit-commands.md, observers.md, scaling.md, testing.md, cli.md]
  - The project: [guarantees.md, limits.md, performance.md, compatibility.md, architecture.md]
  - Reference:
      - reference/core.md
      - reference/front-ends.md
      - reference/observers.md
      - reference/network.md
      - reference/testing.md
      - reference/browser-protocols.md
      - reference/json-format.md
      - reference/transcript-format.md
      - reference/audit-format.md
      - reference/relay-format.md
