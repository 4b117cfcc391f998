"""The parts that families build a decoder from: mixers, feed-forwards and norms."""
