"""The launcher: the profile's sequence, joining the other packages."""
