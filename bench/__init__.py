"""ringcomm measured beside its peers. docs/performance.md gives the commands and the method."""
