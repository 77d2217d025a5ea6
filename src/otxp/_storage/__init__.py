"""What is written when a public object is pickled. The manual describes it, in storing.md."""
