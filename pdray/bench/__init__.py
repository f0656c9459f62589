"""`pdray bench`: named workloads, timed against any server that has OpenAI's `/v1/completions`."""
