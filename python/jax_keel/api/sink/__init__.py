"""Loop sink: many steps of a training loop in one launch."""
