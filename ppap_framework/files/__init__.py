"""File input and output: images, records, the cache, output directories and fingerprints."""
