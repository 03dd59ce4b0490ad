"""From a few labels to calibrated predictions, and to the images that deserve a person's time."""
