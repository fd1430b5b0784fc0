"""The CUDA matmul for prepared weights of any format, on sm80 and later."""
