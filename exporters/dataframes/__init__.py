"""Steps and kernels as columns, for notebooks and Parquet."""
