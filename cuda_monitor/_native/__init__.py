"""Native code between CUPTI's buffers and numpy: pool, collector, decoder, strings, scopes."""
