"""Looking inside running code: `watch`, `capture` and `patch`."""
