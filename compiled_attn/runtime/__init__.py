"""What launching needs, whichever kernel it is: launches as data, the driver, the disk cache and faults."""
