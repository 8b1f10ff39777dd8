"""Tables: records, frames, and CSV, Parquet and Arrow files, as rows for a model."""
