"""The job session, and local and Ray executors."""
