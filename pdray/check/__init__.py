"""`pdray check`: tries the user's own hardware or cluster on a small random model."""
