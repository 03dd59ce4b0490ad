"""From a pretrained model and unlabelled images to an encoder that suits them. `pipeline` lists the stages."""
