"""From a transformed program to a plan of kernels, torch calls and buffers."""
