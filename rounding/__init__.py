"""Choose the integers of a quantized graph well, which costs nothing on the device."""
