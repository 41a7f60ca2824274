"""The wire between a Gateway and the service, defined once for both.

Nothing here does I/O or imports the rest of the project. `errors` and `paths` are also shipped
into every sandbox, so they keep to the standard library of Python 3.9.
"""
