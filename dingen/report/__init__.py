"""Pages, plots and tables, for one run or many."""
