"""Every source of an encoder: timm, transformers, a checkpoint, a module or a file of features."""
