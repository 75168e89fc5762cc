"""Python code inside a program."""

__all__: list[str] = []
