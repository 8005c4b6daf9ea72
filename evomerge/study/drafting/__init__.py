"""`init`: from models and data on a command line to a first study."""
