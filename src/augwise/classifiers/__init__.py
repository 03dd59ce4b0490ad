"""The classifier from few labels: the estimator, its calibration, its expected accuracy and its file."""
