"""One reader for each input format. Each fills the tables of `stepwatch.stream.columns`."""
