"""From a spec to an imported scheme."""
