"""The public signatures. What they do is in `functions`, `jitting` and `reports`."""
