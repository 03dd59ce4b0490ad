"""Are new images like those that a classifier was fitted on: each one, and a folder as a whole?"""
