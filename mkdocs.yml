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
  - Starting:
      - install.md
      - quickstart.md
      - migrating.md
  - PyTorch:
      - pytorch.md
      - pytorch-operators.md
  - Running and serving models:
      - models.md
      - serving.md
      - onnx.md
  - Training:
      - nn.md
      - training.md
      - jit.md
      - shapes.md
      - sharding.md
      - distributed.md
  - Computing:
      - reference.md
      - transforms.md
      - loops.md
      - linalg.md
      - fft.md
  - Devices:
      - cuda.md
      - amd.md
      - metal.md
      - opencl.md
      - webgpu.md
      - dsp.md
      - remote.md
  - Faults and speed:
      - debugging.md
      - faults.md
      - settings.md
      - performance.md
  - Your own kernels:
      - tile.md
      - operations.md
  - Adding a device:
      - backend-guide.md
      - c-renderer.md
      - partial-backends.md
      - conformance.md
      - bench.md
  - The compiler:
      - tutorial.md
      - architecture.md
      - contributing.md
      - changelog.md
      - Licence: licence.md
