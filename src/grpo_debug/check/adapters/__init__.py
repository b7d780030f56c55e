"""Other ways in than a script: a block of the caller's code, or one function in a harness."""
