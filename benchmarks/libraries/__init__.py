"""The same operations in each library, one module a library.

A module has `OPERATIONS`, a function for each operation that it takes part in, and:
`upload(array, device)`, `prepare(function)` (its JIT, if any), `wait(result, device)`,
`download(tensor)` and `version()`.
"""
