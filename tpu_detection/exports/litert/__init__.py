"""Full-integer LiteRT stages, built from the few ops that the Edge TPU maps."""
