"""The operators with symbolic sizes: traced once, and then called at other sizes."""
