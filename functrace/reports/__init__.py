"""What `explain` returns, and how that reads as text and as a page."""
