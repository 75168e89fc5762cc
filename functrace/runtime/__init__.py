"""Running a program. `apply.apply` is the way in."""
