"""Every private name of torch's that the package uses, and the differences between torch's versions."""
