"""The unit file and an example config, which `stepwatch assets` writes out."""
