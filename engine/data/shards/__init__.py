"""The converted form of a data set: class-ordered FFCV files and a Parquet index. See docs/shards.md."""
