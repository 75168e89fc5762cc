"""The transforms of Python functions: each stages a call, transforms its program and applies the result."""
