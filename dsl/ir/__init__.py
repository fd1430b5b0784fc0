"""What a scheme is: formats, levels, records, expressions, the checked model and its programs."""
