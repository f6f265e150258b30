"""What the gated delta rule and KDA share: their scans, gates and per-token vectors."""
