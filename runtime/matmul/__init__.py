"""Products of quantized tensors."""
