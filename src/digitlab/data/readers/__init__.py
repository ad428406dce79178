"""One reader for each file format, and dataset discovery."""
