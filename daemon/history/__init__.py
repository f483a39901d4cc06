"""Steps, spikes and kernels as Parquet."""
