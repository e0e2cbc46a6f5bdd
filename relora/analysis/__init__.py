"""Running, reading and drawing sets of runs, for compare_methods.py and plot_runs.py."""
