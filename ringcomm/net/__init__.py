"""Connections before they carry anything: addresses, handshakes, and the loop they run on."""
