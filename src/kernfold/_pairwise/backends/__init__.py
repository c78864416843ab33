"""Each backend takes a problem and a configuration, and gives a kernel."""
