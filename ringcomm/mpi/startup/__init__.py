"""Only `sitecustomize` belongs here: this directory is on the ranks' `PYTHONPATH`."""
