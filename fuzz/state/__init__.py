"""The `state` property: programs that read and write Python state, which also changes between their calls."""
