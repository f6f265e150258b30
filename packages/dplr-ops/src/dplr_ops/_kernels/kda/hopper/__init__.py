"""The Gluon twins of KDA's `prepare` and `gradients`, for bfloat16 keys of 113 to 128."""
