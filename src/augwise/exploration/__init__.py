"""What is in a folder of images: its clusters, duplicates, outliers, and blank or blurred images."""
