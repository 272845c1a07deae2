"""The Python state of a recorded function: what it reads is guarded, what it changes is replayed.

While the function is traced, an `Observer` sees each line that runs. The line's bytecode says which
names it uses, and a `Snapshot` notes what those names lead to before the line can change it. The
snapshot then gives `Guards`, and its difference from the state afterwards gives an `Outcome`.

Where the bytecode does not show whose attribute a line uses, the name is followed in every object
that has it. So more may be guarded than was read, but not less. Likewise, a line that compares
or formats a `SimpleNamespace` counts as reading all its attributes.
"""
