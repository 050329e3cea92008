"""Reads files that have rows and named columns: CSV, JSON, Parquet and workbooks."""
