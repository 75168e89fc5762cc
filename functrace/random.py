"""Random numbers from explicit keys."""

__all__: list[str] = []
