"""Tables with a row per instance or per sample: CSV, Parquet or in memory."""
