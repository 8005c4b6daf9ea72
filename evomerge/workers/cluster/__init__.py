"""The pool of Ray actors, on one machine or many."""
