"""The work of `finetune`: a student network learns from the labels and from the answers of `predict`."""
