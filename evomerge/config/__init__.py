"""Users' YAML with line numbers in its errors, its schemas, plug-ins, and default places."""
