"""pdray: an LLM inference engine for RL rollouts."""
