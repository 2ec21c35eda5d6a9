"""The columns of Arrow tables and Parquet files."""
