"""The built-in backends that are written in Python. Each defines a `TritonPythonModel`."""
