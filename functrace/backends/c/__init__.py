"""What the generators of C dialects share: types, helper functions, and scalar expressions."""
