"""Tool calls and reasoning: what a chat asks for, and how models write them."""
