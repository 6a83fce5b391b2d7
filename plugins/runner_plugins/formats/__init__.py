"""Weight formats: each reads the checkpoints of one `quant_method`."""
