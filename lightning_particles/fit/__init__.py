"""The algorithm, and what it keeps."""
