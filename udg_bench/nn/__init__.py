"""Networks and their parts: the encoder, decoders, style mixing, queues and weight import."""
