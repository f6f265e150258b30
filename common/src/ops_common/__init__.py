"""What the seqops packages share. Only `override_config` and `ops_common.testing` are public."""

from ops_common._runtime.configs import override_config

__all__ = ["override_config"]
