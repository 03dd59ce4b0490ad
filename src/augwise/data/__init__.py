"""Find, decode and store images, with their label columns and splits."""
