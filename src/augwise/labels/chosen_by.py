"""The column that says how each image came to be labelled, which an honest accuracy depends on."""

CHOSEN_BY = "chosen_by"

RANDOM = "random"  # drawn blindly, so these images measure the accuracy
COVERAGE = "coverage"  # typical of images that had no label near them
UNCERTAIN = "uncertain"  # the classifier could not decide
RARE = "rare"  # unlike the other images
GRID = "grid"  # confirmed in a batch of the classifier's surest guesses
USER = "user"  # the user's own choice
