"""`epd plan`: measure a profile, predict each topology from it, and advise on the best."""
