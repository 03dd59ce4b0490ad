"""From a pretrained model and unlabelled images to an encoder that has what the model lacked."""
