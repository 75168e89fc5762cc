"""Plain torch code in, a Program out."""
