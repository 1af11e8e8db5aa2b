"""This folder is put on `PYTHONPATH`, so it holds only `sitecustomize`."""
