"""Read a folder of Parquet shards, whose samples stay on storage."""
