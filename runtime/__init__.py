"""Running built schemes: quantized tensors, the ops, and the backends that launch kernels."""
