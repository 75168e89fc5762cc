"""From a Python call to a program, and from its outputs back to what the call returns and writes."""
