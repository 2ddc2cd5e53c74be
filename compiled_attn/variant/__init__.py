"""What an attention variant is: an expression that turns a raw score into the softmax's input."""
