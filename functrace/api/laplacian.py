"""The forward Laplacian."""

__all__: list[str] = []
