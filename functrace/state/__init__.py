"""The Python state that a function reads and writes while it is traced.

`recording` is told of each frame that starts. `bytecode` says what its code can touch, and `reach` and `opening`
follow that through the objects that existed before the trace, to `places`. `changes` sorts out what was written.
"""
