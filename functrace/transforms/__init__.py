"""Interpreters from programs to programs. None of them touches a tensor."""
