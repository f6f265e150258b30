"""Patches of other libraries, which import those libraries only when called."""
