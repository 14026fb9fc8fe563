"""Unconverted data sets. Each module turns one way of keeping images into a `Listing`."""
