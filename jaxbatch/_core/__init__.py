"""What everything else is built from: arrays, checks, masks, keys and the keyed order."""
