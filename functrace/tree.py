"""The containers that the transforms accept."""

__all__: list[str] = []
