"""`digitlab demo`: a local page that classifies a drawn or uploaded image."""
