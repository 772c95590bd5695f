"""Looking inside compiled programs."""
