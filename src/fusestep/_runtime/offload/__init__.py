"""State on the host, for parameters on a device. The ordinary CPU step runs on the parameters' twins there."""
