"""From a URL or bytes to an encoder's pixels: fetch, probe, hash and run a recipe."""
