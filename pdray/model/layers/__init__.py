"""What each of the layers in `pdray.protocol.layers` computes, on one rank."""
