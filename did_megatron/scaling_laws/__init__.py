"""What a ladder of small runs says of a large one: the fit, its report, and the best size for a budget."""
