"""Collectives among the ranks of one host, through shared memory: its barrier and its programs."""
