"""From what a caller asks of the output's form to a grammar that a node can compile safely."""
