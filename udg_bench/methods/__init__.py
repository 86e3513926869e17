"""The method interface, then one file for each method."""

from udg_bench.config.loaded import remember_sources

remember_sources(__path__)
