"""The verbs. Each is one command of the shell and one function of the package."""
