"""Other tools of torch's that drive functrace."""
