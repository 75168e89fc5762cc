"""The long tail: operators with no lowering and no definition in other operators."""
