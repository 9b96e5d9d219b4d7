"""From a request for images to its result: execution, metadata, the dataset, the grid and the run record."""
