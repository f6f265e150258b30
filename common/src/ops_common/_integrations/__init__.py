"""What the patches of other libraries share."""
