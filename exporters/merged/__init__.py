"""What `stepwatch merge` writes: one trace of many captures, the table of their collectives, and a summary."""
