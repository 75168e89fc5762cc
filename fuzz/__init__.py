"""Random torch programs, checked against eager. docs/testing.md describes what is covered."""
