"""Schemes, quantized tensors, layouts, operands and the table of architectures."""
