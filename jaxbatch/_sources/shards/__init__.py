"""Files of records, such as tar, JSONL and TFRecord, read by position."""
