"""Networks and their parts: the encoder, decoders, style mixing, queues and weight import."""

from udg_bench.config.loaded import remember_sources

remember_sources(__path__)
