"""Near-duplicate detection: bursts of photographs, video frames and re-encoded copies."""
