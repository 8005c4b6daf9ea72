"""Every merge method on one study, at its defaults and tuned."""
