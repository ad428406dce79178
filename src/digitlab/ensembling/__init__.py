"""Member selection, blending and refitting."""
