"""Each checkpoint format's reader or writer."""
