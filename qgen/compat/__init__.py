"""Drop-ins for other libraries' quantizers, with their names, signatures, shapes and strides."""
