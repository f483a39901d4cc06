"""The unit, its user, an example config and the container files, which `stepwatch assets` writes out."""
