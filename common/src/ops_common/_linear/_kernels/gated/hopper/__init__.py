"""The Gluon twins of the two scans."""
