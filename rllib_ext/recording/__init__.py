"""Recorded play, as Parquet files. Needs only numpy, gymnasium and pyarrow."""
