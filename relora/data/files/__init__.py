"""Finding and reading the files and Hub datasets that --dataset names."""
