"""The mathematics of IMIMLC (Zhang, Luo, Liu and Hou, ACM MM 2024), in NumPy."""
