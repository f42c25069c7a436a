"""Working out exactly how a server will be started or reached, and installing its code."""
