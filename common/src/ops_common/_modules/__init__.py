"""The rest of a layer: the short convolution, the gated norm and the l2 norm."""
