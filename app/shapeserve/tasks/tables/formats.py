"""The formats that tables come in, and their names."""

from typing import Literal, TypeAlias

Format: TypeAlias = Literal["csv", "parquet", "arrow", "jsonl"]

CSV, PARQUET = "text/csv", "application/vnd.apache.parquet"
ARROW = "application/vnd.apache.arrow.stream"
ARROW_FILE_MAGIC = b"ARROW1"

BY_MEDIA_TYPE: dict[str, Format] = {
    CSV: "csv",
    "application/csv": "csv",
    "text/tab-separated-values": "csv",
    PARQUET: "parquet",
    "application/x-parquet": "parquet",
    "application/parquet": "parquet",
    ARROW: "arrow",
    "application/vnd.apache.arrow.file": "arrow",
}
BY_MAGIC: dict[bytes, Format] = {
    b"PAR1": "parquet",
    ARROW_FILE_MAGIC: "arrow",
    b"\xff\xff\xff\xff": "arrow",
}
BY_SUFFIX: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
