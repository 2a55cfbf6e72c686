"""Programs on needle's public API. Run one as `python -m needle.apps.mnist_mlp`."""
