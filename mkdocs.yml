site_name: loomgrad
site_description: A lazy tensor library with a small, fast compiler and pluggable backends
use_directory_urls: false  # so that the site can be read from a folder

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another host

extra_css:
  - site.css

hooks:
  - tools/site_pages.py

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Using it:
      - install.md
      - quickstart.md
      - reference.md
      - nn.md
      - training.md
      - jit.md
      - shapes.md
      - loops.md
      - linalg.md
      - fft.md
      - transforms.md
      - tile.md
      - settings.md
      - faults.md
      - debugging.md
      - migrating.md
  - PyTorch:
      - pytorch.md
      - pytorch-operators.md
  - Several devices:
      - sharding.md
      - distributed.md
  - Models:
      - models.md
      - serving.md
      - onnx.md
  - Backends:
      - cuda.md
      - amd.md
      - metal.md
      - webgpu.md
  - Inside:
      - performance.md
      - architecture.md
      - tutorial.md
      - operations.md
      - backend-guide.md
      - conformance.md
      - contributing.md
      - changelog.md
      - Licence: licence.md
