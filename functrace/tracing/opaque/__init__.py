"""The long tail: operators with no lowering and no definition in other operators."""

from functrace.tracing.opaque.emit import clear_caches, emit_opaque

__all__ = ["clear_caches", "emit_opaque"]
