"""functrace against eager torch, on torch's own database of operators and sample inputs."""
