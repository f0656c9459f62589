"""The deterministic state machines, with no device, network or clock inside."""
