"""One module for each model family, which describes it in a `Family` named `FAMILY`."""
