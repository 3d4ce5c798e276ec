"""What `ringcomm bench` measures: the data, the timing loop and the bandwidth figures."""
