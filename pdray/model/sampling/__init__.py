"""From logits to tokens, for a whole batch at once and without waiting for the device."""
