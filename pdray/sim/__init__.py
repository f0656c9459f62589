"""The production state machines under a virtual clock and network, replayable from a seed."""
