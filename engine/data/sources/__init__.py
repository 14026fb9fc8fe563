"""Every kind of unconverted data set. `recognising.list_source` tells them apart."""
