import os

os.environ.setdefault("LOOM_SPEC", "1")  # tests always run the verifier
os.environ.setdefault("LOOM_DEVICE", "CPU")
collect_ignore_glob = ["*/__main__.py", "*/build/*"]
