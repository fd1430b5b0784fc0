"""What the CPU kernels share: vectors, the arithmetic of specs, tiles and stored bytes."""
