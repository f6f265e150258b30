"""A third party's op package. This file stays empty, so that listing ops imports no torch."""
