"""What a run records: local JSONL, trackers and curves."""
